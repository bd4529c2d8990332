"""Whether a function could tell a copy of an argument from the argument itself."""

import dis
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from autolayout.engine.spec.identity import short_name
from autolayout.engine.spec.looking import entries_of, items_of
from autolayout.engine.spec.reach import Binding, Reach, is_installed, nested_code, package_of
from autolayout.functions.effects.snapshot import Snapshot
from autolayout.functions.invocation import Invocation
from autolayout.functions.runtime.copies import is_pinned
from autolayout.support.strides import is_dense_in, memory_order
from autolayout.torch_api.tensors import storage_id, view_base

# Code that mentions one of these names gets another answer from the copy of such a tensor.
_QUESTIONS: dict[str, Callable[[Tensor], bool]] = {
    "is_leaf grad_fn retains_grad": lambda t: t.requires_grad,
    "grad": lambda t: t.requires_grad or t.grad is not None,
    "requires_grad enable_grad set_grad_enabled": (
        lambda t: t.requires_grad and not torch.is_grad_enabled()
    ),
    "is_pinned pin_memory": is_pinned,
    "is_shared": lambda t: t.is_shared(),
    "is_inference": lambda t: t.is_inference(),
    "_base _is_view storage_offset": lambda t: view_base(t) is not None,
    "Parameter": lambda t: isinstance(t, nn.Parameter),
    "_version share_memory_ id": lambda t: True,
    # Their result has the gaps of their argument.
    "slice_scatter select_scatter diagonal_scatter": lambda t: not is_dense_in(t, memory_order(t)),
}
_COMPARES_MEMORY = frozenset({"data_ptr", "untyped_storage", "storage", "is_set_to"})
# Libraries use these for other things than their arguments.
_ONLY_IN_USER_CODE = frozenset({"grad", "id"})


@dataclass(frozen=True)
class Introspection:
    """What the code of a call asks about tensors, other than their values and shapes."""

    questions: tuple[tuple[str, Callable[[Tensor], bool]], ...]
    compares_identity: bool

    @classmethod
    def of(cls, reach: Reach) -> "Introspection":
        names = {*(reach.names.keys() - _ONLY_IN_USER_CODE), *reach.user_names}
        for function in reach.foreign:
            names.update(_foreign_names(function))
        own = [f for f in reach.functions if not is_installed(package_of(f))]
        values = [binding.get() for binding in reach.bindings if not binding.in_library]
        if any(type(value).__name__.startswith("Weak") for value in values):
            names.add("id")  # Which tensors a weak table holds cannot be read.
        asked = [(names.intersection(x.split()), differs) for x, differs in _QUESTIONS.items()]
        return cls(
            tuple((min(mentioned), differs) for mentioned, differs in asked if mentioned),
            any(_uses_is(function.__code__) for function in own)
            or not _COMPARES_MEMORY.isdisjoint(names)
            or any(map(_may_be_keyed_by_tensors, values)),
        )

    def obstacle(
        self, call: Invocation, copied: list[Tensor], bindings: tuple[Binding, ...], branches: bool
    ) -> str | None:
        """Why these arguments of a call must not be copied, if so."""
        for name, differs in self.questions:
            if any(map(differs, copied)):
                return f"it names {name}, which can tell a copy from the argument"
        if not (self.compares_identity or branches):
            return None
        storages = {storage_id(tensor) for tensor in copied}
        ids = set(map(id, copied))
        if self.compares_identity:
            rest = call.swapped(dict.fromkeys(ids, torch.empty(0)))
            shared = len(storages) < len(copied) or storages & Snapshot(bindings, rest).storages
        else:
            # A path that was never probed may write to the other tensor, unseen by the copy.
            others = [tensor for tensor in call.tensors if id(tensor) not in ids]
            others += [value for b in bindings if issubclass(type(value := b.get()), Tensor)]
            shared = storages.intersection(map(storage_id, others))
        if shared:
            return "an argument shares memory with another tensor in reach, and a copy would not"
        return None


def _foreign_names(function: Any) -> Iterable[str]:
    """The name of one of torch's functions, and that of the grad mode that it may wrap."""
    yield short_name(function).rpartition(".")[2]
    if type(function) is FunctionType and "ctx_factory" in function.__code__.co_freevars:
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index("ctx_factory")]
        yield type(getattr(cell.cell_contents, "__self__", None)).__name__


@functools.lru_cache(maxsize=4096)
def _uses_is(code: CodeType) -> bool:
    """Whether the code has an `is` whose right side is not a constant, such as None."""
    return any(
        step.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for inner in nested_code(code)
        for before, step in itertools.pairwise(dis.get_instructions(inner))
    )


def _may_be_keyed_by_tensors(value: Any) -> bool:
    if not issubclass(kind := type(value), dict | set | frozenset):
        return False
    keys = [key for key, _ in items_of(value)] if issubclass(kind, dict) else entries_of(value)
    return not keys or issubclass(type(keys[0]), Tensor)
