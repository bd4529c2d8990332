"""Guards that Dynamo leaves out, on values that it reaches from a frame's variables."""

import functools
import importlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from autolayout.support.interrupts import suppress
from autolayout.torch_api.tracing.aspects import attribute_names, has_defaults, zeros_in
from autolayout.torch_api.tracing.hooks import Place, before, break_graph

with suppress(Exception):  # Without one of these, the feature `CAPTURES` is off.
    from torch._dynamo import exc, symbolic_convert
    from torch._dynamo import variables as kinds
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import (
        AttrSource,
        DictGetItemSource,
        GlobalSource,
        is_constant_source,
        is_from_global_source,
        is_from_local_source,
    )
    from torch._dynamo.variables import builder, dicts, user_defined

_SCALARS = (bool, int, float, str, bytes, type(None))
# They keep a class's special methods for the whole process. Not each torch has them all.
_CACHES_OF_SLOTS = (
    ("object_protocol", "_get_cached_slots"),
    ("base", "_tp_type"),
    ("base", "_compute_slotdefs"),
)


def add_guard(converted: Any, holds: Callable[[], bool]) -> None:
    """Make a captured frame depend on one more condition."""
    _add(converted.guarded_code.guard_manager.root, lambda _: holds(), "state that the trace read")


def _add(manager: Any, holds: Any, description: str) -> None:
    takes_stack = "arg2" in manager.add_lambda_guard.__doc__
    manager.add_lambda_guard(holds, [description], *[None] * takes_stack)


class Alike(NamedTuple):
    """A guard that this function gives for a value what it gave."""

    aspect: Callable[[Any], Any]
    now: Any

    def __call__(self, value: Any) -> bool:
        return self.aspect(value) == self.now


def _same(aspect: Callable[[Any], Any]) -> Callable[[Any, Any], None]:
    """What makes a guard that this function gives for a value what it gives now."""

    def create(guards: Any, guard: Any) -> None:
        now = aspect(guards.get(guard.originating_source))
        _add(guards.get_guard_manager(guard), Alike(aspect, now), f"{guard.name} is alike")

    return create


_same_zeros, _same_attributes, _same_truth = map(_same, (zeros_in, attribute_names, has_defaults))


def more_guards() -> Iterator[Place]:
    yield from _absences()
    yield from _globals()
    yield from _wholes()
    yield _twins()


def _twins() -> Place:
    """Dynamo takes an argument that is also a global for one value, and guards nothing."""
    usual = builder.make_dupe_guard

    def make(source: Any, earlier: Any, *rest: Any) -> Any:
        found, pair = usual(source, earlier, *rest), (source, earlier)
        if found or not earlier:
            return found
        is_mixed = any(map(is_from_local_source, pair)) and any(map(is_from_global_source, pair))
        return (
            functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=earlier) if is_mixed else None
        )

    return builder, "make_dupe_guard", make


def guard_value(building: Any, value: Any) -> None:
    """For each value that the trace reads from a source."""
    if is_constant_source(building.source):
        return
    if zeros_in(value):
        building.install_guards(_same_zeros)
    elif type(value) is defaultdict:
        building.install_guards(_same_truth)
    elif type(value) is FunctionType and value.__closure__:
        building.install_guards(_same_attributes)
    elif type(value) is object:  # A sentinel, which code compares with `is`.
        building.install_guards(GuardBuilder.ID_MATCH)
    read = _identity(value)

    def create(guards: Any, guard: Any) -> None:
        """Dynamo makes its guards of the values that it finds once the trace has ended."""
        if _identity(guards.get(guard.originating_source)) != read:
            _add(guards.guard_manager.root, lambda _: False, f"{guard.name} changed meanwhile")

    building.install_guards(create)


def _identity(value: Any) -> Any:
    """What a guard would say of a value."""
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)
    if kind is FunctionType:
        return id(value.__code__)
    return id(value if issubclass(kind, type) else kind)


def _absences() -> Iterator[Place]:
    """Code may catch the error for a key or an attribute that is missing, as `os.getenv` does."""

    def missing_key(variable: Any, tracer: Any, key: Any) -> None:
        if key not in variable:
            variable.install_dict_contains_guard(tracer, [key])

    objects: Any = user_defined.UserDefinedObjectVariable
    tables = getattr(dicts, "DunderDictVariable", None)  # An object's `__dict__`. Not in 2.11.
    getter = "var_getattr" if hasattr(objects, "var_getattr") else "tp_getattro_impl"  # From 2.14.
    get_attribute = getattr(objects, getter)

    def attribute(variable: Any, tracer: Any, name: str) -> Any:
        if (source := variable.source) is None:
            return get_attribute(variable, tracer, name)
        if name == "__dict__" and not tables:
            install_guard(source.make_guard(_same_attributes))
        elif _is_delegated(variable.value, name):
            lacks = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
            install_guard(source.make_guard(lacks))
        try:
            return get_attribute(variable, tracer, name)
        except exc.ObservedAttributeError:
            install_guard(_has_attribute(source, name))
            raise

    def same_keys(variable: Any, *_: Any, **__: Any) -> None:
        if variable.source is not None:
            install_guard(variable.source.base.make_guard(_same_attributes))

    lookup = "getitem_const_raise_exception_if_absent"
    code = getattr(dicts.ConstDictVariable, lookup).__code__
    if "install_dict_contains_guard" not in code.co_names:  # In 2.16 it guards itself.
        yield before(dicts.ConstDictVariable, lookup, missing_key)
    yield objects, getter, attribute
    if tables:
        yield tables, "install_dict_contains_guard", same_keys
        yield tables, "install_dict_keys_match_guard", same_keys


def _wholes() -> Iterator[Place]:
    """Code may read all of a table, as a format does, or ask which methods a class has."""
    for name in ("as_python_constant", "repr_impl", "tp_repr_impl"):
        if hasattr(dicts.ConstDictVariable, name):
            yield before(dicts.ConstDictVariable, name, _guard_keys)
    for home, name in _CACHES_OF_SLOTS:
        if cached := getattr(module := getattr(kinds, home, None), name, None):
            yield module, name, functools.cache(cached.__wrapped__)


def _guard_keys(table: Any, *_: Any) -> None:
    table.install_dict_keys_match_guard()


def _has_attribute(source: Any, name: str) -> Any:
    if "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        return source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name))
    return AttrSource(source, name).make_guard(GuardBuilder.HASATTR)  # In 2.11.


def _is_delegated(value: Any, name: str) -> bool:
    """Whether a `__getattr__` of the program's answers, until the object gets this attribute."""
    fallback = inspect.getattr_static(type(value), "__getattr__", None)
    if fallback is None or fallback is nn.Module.__getattr__ or not type(value).__dictoffset__:
        return False
    return inspect.getattr_static(value, name, fallback) is fallback


def _globals() -> Iterator[Place]:
    inliner: Any = symbolic_convert.InliningInstructionTranslator
    by_module = inliner.get_globals_source_and_value

    def globals_of(tracer: Any, name: str) -> Any:
        """Dynamo takes a function's globals to be those of the module of their `__name__`."""
        variables = tracer.f_globals
        module = sys.modules.get(variables.get("__name__"))
        if getattr(module, "__dict__", None) is variables:
            return by_module(tracer, name)
        if tracer.current_instruction.opname != "LOAD_GLOBAL":
            break_graph("A write to a global outside any module")
        source = GlobalSource(tracer.output.install_global_by_id("___unnamed_scope", variables))
        table = builder.VariableBuilder(tracer, source)(variables)
        return variables, table, DictGetItemSource(source, name)

    yield inliner, "get_globals_source_and_value", globals_of
    yield symbolic_convert, "is_stdlib", lambda module: False  # It trusts their globals.
    yield symbolic_convert, "_import_module", importlib.import_module  # Its own has a cache.
