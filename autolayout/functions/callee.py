"""A dispatched function, and what can be known of it without running it."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from autolayout.engine.spec import identity
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.spec.arguments import ArgumentFields, OpaqueError, sign, sign_owner
from autolayout.engine.spec.containers import is_container
from autolayout.engine.spec.context import (
    context_fields,
    context_signature,
    convolution_fields,
    this_machine,
)
from autolayout.engine.spec.modules import is_numbered, module_fields, module_signature
from autolayout.engine.spec.reach import Binding, is_trusted, reach_of
from autolayout.engine.spec.signature import Signature, Walk, walk_for
from autolayout.engine.spec.tensors import tensor_fields
from autolayout.errors import MemoryLimitError
from autolayout.functions.effects.shrinking import plain_need
from autolayout.functions.implicit_self import accepting_self, positional, signature_of
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function, Options
from autolayout.hardware.devices import CPU, Backend, backend_for
from autolayout.settings import current
from autolayout.support.lazy import lazy
from autolayout.support.tables import BindingTable, BoundedTable
from autolayout.targets.lookup import on_host
from autolayout.torch_api.tensors import is_ordinary_tensor
from autolayout.units import format_bytes

_ASKS_FOR_STRIDES = frozenset({"stride", "is_contiguous", "storage_offset"})
_TOUCHES_MEMORY = frozenset({"data_ptr", "numpy", "untyped_storage", "to_dlpack", "ops"})
_MAX_COMPILED_VARIANTS = 64
_MAX_SPEC_FACTS = 256
EXACT_CALLS, MAX_LOOSE_CALLS = 8, 128


@dataclass(frozen=True)
class CodeFacts:
    """What a function names. It is taken at the first call, when its globals exist."""

    source: str
    bindings: tuple[Binding, ...]
    modules: tuple[weakref.ref[nn.Module], ...]
    captured: str  # A hash of the layouts of the tensors that it names.
    captures_grad: bool
    has_parameters: bool
    asks_for_strides: bool
    may_need_contiguous: bool  # It looks at strides, or hands memory to foreign code.


@dataclass(frozen=True)
class CallSpec:
    """A call with its spec, and what was found while making that. Nothing bound may keep one."""

    callee: "Callee"
    call: Invocation
    spec: ArgumentSpec
    arguments: ArgumentFields
    device: torch.device
    opaque: str | None = None  # The type of an argument that the spec cannot see into.

    @property
    def backend(self) -> Backend:
        return backend_for(self.device)

    @lazy
    def allowed(self) -> int | None:
        """The memory limit in bytes."""
        settings = current()
        general = None if settings.mode == "off" else settings.memory_limit
        limit = self.callee.options.memory_limit or general
        return None if limit is None else self.backend.allowed_bytes(limit)

    @lazy
    def plain_need(self) -> int | None:
        """The plain call's working memory, if there is a limit and it can be told."""
        if self.allowed is None or self.opaque:
            return None
        return plain_need(self.callee.function, self.call, self.backend, self.allowed)

    def plain_fits(self) -> bool:
        return (self.plain_need or 0) <= (self.allowed or 0)

    def too_large(self, why: str) -> MemoryLimitError:
        return MemoryLimitError(
            f"{self.callee.name} needs about {format_bytes(self.plain_need or 0)} of working "
            f"memory, and the limit is {format_bytes(self.allowed or 0)}; {why}. Raise "
            "memory_limit, or list a leaner implementation in strategies"
        )


class Callee:
    def __init__(self, function: Function, options: Options, name: str | None = None) -> None:
        self.function = function
        self.options = options
        self.name = name or identity.short_name(function)
        self.compiled: BoundedTable[Any] = BoundedTable(_MAX_COMPILED_VARIANTS)
        self.captures: BoundedTable[Any] = BoundedTable(_MAX_COMPILED_VARIANTS)
        self.spec_facts: BoundedTable[Any] = BoundedTable(_MAX_SPEC_FACTS)
        self.graphs_with_state: BindingTable[Any] = BindingTable(_MAX_SPEC_FACTS)  # Decisions.
        self.unplanned: BoundedTable[Function] = BoundedTable(_MAX_SPEC_FACTS)
        self.without_whole: Function | None = None  # What a step runs then, if not `function`.
        self.compile_failure: str | None = None
        signature = signature_of(function)
        self._parameters = list(signature.parameters) if signature else []
        self._positional = len(positional(signature))
        self._takes_self = self._parameters[:1] in (["self"], ["cls"])
        self._owner = function.__self__ if isinstance(function, MethodType) else None
        self._key = options.key
        self.implementations = options.implementations
        # A decorator may hide the `self` of a module's `forward`.
        if self._takes_self or (name is not None and name.endswith(".forward")):
            self._key = None if options.key is None else accepting_self(options.key, function)
            self.implementations = {
                label: accepting_self(other, function)
                for label, other in self.implementations.items()
            }
        self.last_walk: Walk = lambda args, kwargs: None  # The next call is likely to fit it.
        self._sources: BoundedTable[str] = BoundedTable(64)

    @lazy
    def code_facts(self) -> CodeFacts:
        reach = reach_of(self.function)
        values = [binding.get() for binding in reach.bindings]
        tensors = [value for value in values if is_ordinary_tensor(value)]
        extensions = [
            value
            for value in reach.foreign
            if issubclass(type(value), BuiltinFunctionType)
            and value.__module__
            and not is_trusted(value)
        ]
        asks = not _ASKS_FOR_STRIDES.isdisjoint(reach.names)
        others = [identity.source_hash(reach_of(f)) for f in self.options.implementations.values()]
        return CodeFacts(
            source=identity.digest([identity.source_hash(reach), others]),
            bindings=tuple(reach.bindings),
            modules=tuple(weakref.ref(m) for m in reach.modules if m is not self._owner),
            captured=identity.digest([tensor_fields("", t, False) for t in tensors]),
            captures_grad=any(tensor.requires_grad for tensor in tensors),
            has_parameters=bool(reach.modules) or any(type(t) is nn.Parameter for t in tensors),
            asks_for_strides=asks,
            may_need_contiguous=bool(asks or extensions or _TOUCHES_MEMORY & reach.names.keys()),
        )

    def signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
        """The exact description of a call. Equal signatures imply equal specs."""
        walk = walk_for(self._without_owner(args)[1], kwargs)
        if self.code_facts.modules or self._key or self._takes_self or self._owner is not None:
            walk = functools.partial(Callee._with_surroundings, weakref.proxy(self), walk)
        self.last_walk = walk
        if walked := walk(args, kwargs):
            return walked
        return (self._opaque(args, kwargs), current(), context_signature()), ()

    def _with_surroundings(
        self, walk: Walk, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Signature | None:
        """Add `self`, the user's key, and the modules that the function names."""
        owner, rest = self._without_owner(args)
        if (walked := walk(rest, kwargs)) is None:
            return None
        try:
            owners = owner is None or sign_owner(owner)
        except OpaqueError:
            return None
        key = self._key and repr(self._key(*args, **kwargs))
        named = map(module_signature, _alive(self.code_facts.modules))
        return (walked[0], key, owners, *named), walked[1]

    def quick_test(self, key: Any, guard: Callable[..., bool], streak: int) -> Any:
        """Whether another call has this signature, for one that is bound to the plain call.

        That is right for any call, so the test may miss a change inside a module for a while. It
        passes a share of as many calls as the `streak` of those that had their whole signature.
        """
        if callable(key[0]):
            return key[0](key, guard)
        inner, left = key[0], min(streak - EXACT_CALLS, MAX_LOOSE_CALLS)
        if left <= 0 or self._key or type(inner) is not tuple or not callable(inner[0]):
            return None
        has_owner = self._takes_self and key[2] is not True
        if not (matches := inner[0](inner, guard)) or (has_owner and type(key[2][0]) is not int):
            return None

        def test(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal left
            left -= 1
            if left < 0 or not has_owner:
                return left >= 0 and matches(args, kwargs)
            return args and is_numbered(args[0], key[2][0]) and matches(args[1:], kwargs)

        return test

    def _without_owner(self, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """The `self` of a call, or None, and its other arguments."""
        if self._takes_self and args and _is_owner(args[0]):
            return args[0], args[1:]
        return self._owner, args

    def _opaque(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """The type of an argument that a spec cannot see into, if there is one."""
        owner, args = self._without_owner(args)
        try:
            if owner is not None and not isinstance(owner, nn.Module):
                sign_owner(owner)
            sign((*args, *kwargs.values()), {})
        except OpaqueError as error:
            return str(error)
        except RecursionError:
            return "container that holds itself"
        return None

    def describe(self, call: Invocation) -> CallSpec:
        """The spec of a call."""
        found = ArgumentFields()
        opaque = self._opaque(call.args, call.kwargs)
        owner = None
        if opaque is None:
            owner = self._describe_arguments(call, found)
        else:
            found.fields["opaque"] = opaque
        device = _computing_device(found)
        options = self.options
        fields = {
            "source": self._source(owner, found),
            **found.fields,
            **dict(context_fields(device) + convolution_fields(device)),
        }
        fields["layout"] = options.layout
        if options.strategies is not None:
            names = [entry for entry in options.strategies if isinstance(entry, str)]
            fields["strategies"] = " ".join([*names, *options.implementations])
        if options.memory_limit is not None:
            fields["memory_limit"] = str(options.memory_limit)
        if self._key is not None and opaque is None:
            fields["key"] = self._key_field(repr(call.apply(self._key)))
        name = identity.qualified_name(self.function)
        spec = ArgumentSpec(
            "dispatch", name, tuple(fields.items()), this_machine(device), self.name
        )
        return CallSpec(self, call, spec, found, device, opaque)

    def _describe_arguments(self, call: Invocation, found: ArgumentFields) -> Any:
        """Fill `found`, and return the `self` of the call, if it has one."""
        owner, args = self._without_owner(call.args)
        if owner is not None:
            found.add_owner("self", owner)
        for index, value in enumerate(args, len(call.args) - len(args)):
            found.add(self._parameters[index] if index < self._positional else f"#{index}", value)
        for name in self._keywords(call):
            found.add(name, call.kwargs[name])
        code_facts = self.code_facts
        for index, module in enumerate(_alive(code_facts.modules)):
            found.modules.append(module)
            found.fields.update(module_fields(f"module#{index}", module))
        needs_grad = code_facts.captures_grad and torch.is_grad_enabled()
        found.fields["captured"] = code_facts.captured[:8] + (" grad" if needs_grad else "")
        return owner

    def in_order(self, call: Invocation) -> list[Any]:
        """The arguments of a call, the same whether they came by position or by keyword."""
        return [*call.args, *(call.kwargs[name] for name in self._keywords(call))]

    def _keywords(self, call: Invocation) -> list[str]:
        if len(call.kwargs) < 2:
            return list(call.kwargs)
        order = {name: index for index, name in enumerate(self._parameters)}
        return sorted(call.kwargs, key=lambda name: order.get(name, len(order)))

    def _source(self, owner: Any, found: ArgumentFields) -> str:
        """The function's hash, with the code that it reaches through `self`."""
        if isinstance(owner, nn.Module):
            return identity.digest([self.code_facts.source, found.fields["self.structure"]])
        if owner is None or owner is self._owner:
            return self.code_facts.source
        kind = owner if isinstance(owner, type) else type(owner)
        source = self._sources.get(kind)
        if source is None:
            methods = identity.source_hash(reach_of(self.function, kind))
            source = identity.digest([self.code_facts.source, methods])
            self._sources.remember(kind, source)
        return source

    def _key_field(self, text: str) -> str:
        if " at 0x" in text:
            raise TypeError(
                f"the key of {self.name} returned {text}, which will not be the same in the next "
                "run; return numbers, strings, or tuples of them"
            )
        return text if len(text) <= 80 else identity.digest(text)


def _is_owner(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, nn.Module) or not (issubclass(kind, Tensor) or is_container(kind))


def _alive(modules: tuple[weakref.ref[nn.Module], ...]) -> list[nn.Module]:
    return [module for reference in modules if (module := reference()) is not None]


def _computing_device(found: ArgumentFields) -> torch.device:
    weights = [next(module.parameters(), None) for module in found.modules]
    devices = [t.device for t in (*found.tensors.values(), *weights) if t is not None]
    return next((device for device in devices if not on_host(device)), CPU)
