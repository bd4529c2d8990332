"""Packed copies of weights, which any write through torch drops.

A weight's storage is marked as copy-on-write, with no second owner. Whatever then asks torch for
writable memory takes the mark away, at no cost. A weight without its mark has no valid copy.
"""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autolayout.errors import DeclinedError
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memory import free_host_bytes
from autolayout.interrupts import own
from autolayout.operators.cover import pausing
from autolayout.operators.lowerings.schedule import Derivation
from autolayout.operators.runtime.mapped import is_in_checkpoint
from autolayout.settings import Settings
from autolayout.torch_dispatcher import is_marked, mark, move_into_torch
from autolayout.torch_libraries import bytes_held
from autolayout.torch_private import (
    address_to_read,
    in_backward,
    storage_id,
    tensors_on_storage,
    view_base,
    write_count,
)

_WORTH_USES = 4  # A weight that is written again before so many uses has not repaid a copy.
_CHANGING_FROM = 3  # Such writes in a row.
_REFUSED_USES = 1024  # After these, a weight that was passed over is looked at again.

_generations = itertools.count()


class Policy(NamedTuple):
    mode: str  # The setting `weight_copies`.
    limit: int | None  # For all copies together, and as much again for a candidate's work.

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(settings: Settings, room: int | None) -> "Policy":
        """`room` is what a dispatched call's limit leaves. Else the setting's limit holds."""
        if room is None and (limit := settings.memory_limit) is not None:
            room = backend_for(torch.device("cpu")).allowed_bytes(limit)
        return Policy(settings.weight_copies, None if room is None else room // 2)


@dataclass(eq=False)
class _Watch:
    """What is known of one storage."""

    # Each with the states of the other weights that it holds.
    copies: dict[Hashable, tuple[Tensor, object]] = field(default_factory=dict)
    generation: int = field(default_factory=lambda: next(_generations))  # New after each write.
    nbytes: int = 0  # Of the copies.
    is_marked: bool = False
    stamp: tuple[int, int] | None = None  # For a trusted one: its address and its count of writes.
    uses: int = 0  # Since the last write.
    wasted: int = 0  # Writes in a row that came too soon.
    judged: Policy | None = None  # Under which `obstacle` was found.
    obstacle: str | None = None
    refusals: int = 0
    # Where it lay before it was moved. Another thread may still be reading that.
    mapping: torch.UntypedStorage | None = None

    @property
    def keeps_changing(self) -> bool:
        return self.wasted >= _CHANGING_FROM and self.uses <= 2 * _WORTH_USES


_watches: dict[int, _Watch] = {}  # By `storage_id`.
_fetched: dict[int, list[Any]] = {}  # By the `id` of a `Fetched`.
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def parameter_of(tensor: Tensor) -> Tensor | None:
    """The parameter that a tensor is, or is a view of."""
    found = tensor if type(tensor) is nn.Parameter else view_base(tensor)
    if type(found) is nn.Parameter:
        return found
    return tensor if tensor.is_inference() and storage_id(tensor) in _watches else None


def announce(parameters: Iterable[Tensor], policy: Policy) -> None:
    """A view of an inference tensor knows no base, so these are known by their storages."""
    for parameter in parameters:
        if type(parameter) is nn.Parameter and parameter.is_inference() and parameter.is_cpu:
            _current(parameter, policy)


def is_steady(tensor: Tensor, policy: Policy) -> bool:
    """Whether a copy of it may be kept: it is a parameter that is not being trained."""
    parameter = parameter_of(tensor)
    if parameter is None:
        return False
    is_trained = parameter.requires_grad and (torch.is_grad_enabled() or in_backward())
    return not is_trained and may_copy(tensor, policy)


def may_copy(tensor: Tensor, policy: Policy) -> bool:
    """For any tensor that is meant to stay as it is. This counts as a use."""
    if policy.mode == "off" or not tensor.is_cpu:
        return False
    watch = _current(tensor, policy)
    watch.uses += 1
    if watch.obstacle is None:
        return not watch.keeps_changing
    watch.refusals += 1
    if watch.refusals % _REFUSED_USES == 0:
        watch.judged = None
    return False


def copy_of(tensor: Tensor, derivation: Derivation, *others: Tensor, policy: Policy) -> Tensor:
    """The kept copy of a steady weight, into which `others` may be folded.

    Raises `DeclinedError` if none can be made after all.
    """
    watch, key = _current(tensor, policy), (derivation.key, tensor.storage_offset())
    states = [_state_of(other, policy) for other in others] if others else None
    found = watch.copies.get(key)
    if found is not None and found[1] == states:
        return found[0]
    with _lock:
        _start_watching(watch, tensor, derivation.nbytes, policy)
        copies = watch.copies  # A write from now on replaces this table.
        made = pausing(derivation.make, tensor, *others)
        copies[key] = made, states
        watch.nbytes = sum(bytes_held(copy) for copy, _ in watch.copies.values())
    return made


def _state_of(tensor: Tensor, policy: Policy) -> Hashable:
    """Equal states mean equal values."""
    watch = _current(tensor, policy)
    if not watch.is_marked and watch.stamp is None:
        with _lock:
            _start_watching(watch, tensor, 0, policy)
    return watch.generation, tensor.storage_offset()


def _start_watching(watch: _Watch, tensor: Tensor, nbytes: int, policy: Policy) -> None:
    if not watch.is_marked:
        watch.obstacle = _obstacle(tensor, policy)
    watch.obstacle = watch.obstacle or _prepare(watch, tensor, nbytes, policy)
    if watch.obstacle:
        raise DeclinedError(watch.obstacle)


class Fetched:
    """Many weights' copies at once, for as long as no watched weight at all is written or freed."""

    def __init__(self) -> None:
        weakref.finalize(self, _fetched.pop, id(self), None).atexit = False
        self._watched: list[weakref.ref[_Watch]] = []
        self._uses = 0

    def get(self, weights: Sequence[Tensor]) -> Any:
        """What `put` was given, or None."""
        addresses, copies = _fetched.get(id(self), (None, None))
        if addresses == list(map(address_to_read, weights)) and all(map(is_marked, weights)):
            self._uses += 1
            return copies
        for reference in self._watched:
            if watch := reference():
                watch.uses += self._uses
        self._uses = 0
        return None

    def put(self, weights: Sequence[Tensor], fetch: Callable[[], Any]) -> Any:
        pending: list[Any] = [None, None]
        _fetched[id(self)] = pending  # A write from now on takes it out.
        copies = fetch()
        watches = [_watches.get(storage_id(weight)) for weight in weights]
        self._watched = [weakref.ref(watch) for watch in watches if watch is not None]
        # One that keeps changing is asked about in each call, to learn when it has stopped.
        if all(watch and watch.is_marked and not watch.keeps_changing for watch in watches):
            pending[:] = list(map(address_to_read, weights)), copies
        return copies


def _forget(key: int) -> None:
    _watches.pop(key, None)
    _fetched.clear()


def kept_bytes(tensor: Tensor) -> int:
    """What the copies of a weight take, its move out of a file included."""
    watch = _watches.get(storage_id(tensor))
    return 0 if watch is None else _bytes_of(watch)


def why_passed_over(tensor: Tensor) -> str | None:
    watch = _watches.get(storage_id(tensor))
    if watch is None:
        return None
    return watch.obstacle or ("it keeps changing" if watch.keeps_changing else None)


def _bytes_of(watch: _Watch) -> int:
    return watch.nbytes + (0 if watch.mapping is None else watch.mapping.nbytes())


def _stamp(tensor: Tensor) -> tuple[int, int]:
    start = address_to_read(tensor) - int(tensor.storage_offset()) * tensor.itemsize
    return start, write_count(tensor)


def _current(tensor: Tensor, policy: Policy) -> _Watch:
    """The watch of a weight, without any copy that a write has outdated."""
    watch = _watches.get(key := storage_id(tensor))
    if watch is not None and watch.judged == policy and not _was_written(watch, tensor, policy):
        return watch
    with _lock:
        if key not in _watches:
            weakref.finalize(tensor.untyped_storage(), _forget, key).atexit = False
            _watches[key] = _Watch()
        watch = _watches[key]
        was_written = _was_written(watch, tensor, policy)
        if was_written:
            _fetched.clear()
            watch.copies, watch.nbytes, watch.generation = {}, 0, next(_generations)
            watch.wasted = watch.wasted + 1 if watch.uses <= _WORTH_USES else 0
            watch.is_marked, watch.stamp, watch.uses = False, None, 0
        watch.obstacle = None if watch.is_marked else _obstacle(tensor, policy)
        watch.judged = policy
        if was_written and watch.obstacle is None:  # To learn whether it goes on changing.
            watch.obstacle = _prepare(watch, tensor, 0, policy)
    return watch


def _was_written(watch: _Watch, tensor: Tensor, policy: Policy) -> bool:
    if watch.is_marked:
        return not is_marked(tensor)
    return watch.stamp is not None and (policy.mode != "trusted" or watch.stamp != _stamp(tensor))


def _obstacle(tensor: Tensor, policy: Policy) -> str | None:
    return None if policy.mode == "trusted" else _why_unseen(tensor)


def _why_unseen(tensor: Tensor) -> str | None:
    """Why a write to an unmarked weight might not go through torch."""
    storage = tensor.untyped_storage()
    if storage.is_shared():
        return "it is in shared memory"
    if is_marked(tensor):
        return "it is a lazy clone"
    if storage.resizable():
        return None
    if not is_in_checkpoint(address_to_read(tensor)):
        return "NumPy or other code may write to its memory"
    # The storage's own object counts as one, and so does the parameter.
    others = tensors_on_storage(storage) - 2 - (type(tensor) is not nn.Parameter)
    return "it lies in a file, and has other views" if others > 0 else None


def _prepare(watch: _Watch, tensor: Tensor, nbytes: int, policy: Policy) -> str | None:
    """Start to watch a weight that is to get a copy of `nbytes`. Returns why not, if not."""
    storage = tensor.untyped_storage()
    is_new = not watch.is_marked and watch.stamp is None
    can_mark = is_new and (policy.mode != "trusted" or _why_unseen(tensor) is None)
    moves = can_mark and not storage.resizable()
    nbytes += storage.nbytes() * moves
    kept = sum(map(_bytes_of, list(_watches.values()))) if nbytes else 0
    if policy.limit is not None and kept + nbytes > policy.limit:
        return "its copy would not fit the memory limit"
    if policy.limit is None and nbytes and kept + 2 * nbytes > free_host_bytes():
        return "copies would take over half of the free memory"
    if can_mark:
        try:
            if moves:
                watch.mapping = move_into_torch(storage)
            mark(tensor)
            watch.is_marked = True
        except own(RuntimeError, AttributeError):
            if policy.mode != "trusted":
                return "torch does not own its memory"
    if is_new and not watch.is_marked:
        watch.stamp = _stamp(tensor)
    return None
