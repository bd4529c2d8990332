"""Packed copies of weights, which any write through torch drops.

A weight's storage is marked as copy-on-write, with no second owner. Whatever then asks torch for
writable memory takes the mark away, at no cost. A weight without its mark has no valid copy.
"""

import functools
import os
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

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
_CHANGING = "it keeps changing"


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

    copies: dict[Hashable, Tensor] = field(default_factory=dict)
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


_watches: dict[int, _Watch] = {}  # By `storage_id`.
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def parameter_of(tensor: Tensor) -> Tensor | None:
    """The parameter that a tensor is, or is a view of."""
    found = tensor if type(tensor) is nn.Parameter else view_base(tensor)
    return found if type(found) is nn.Parameter else None


def is_steady(tensor: Tensor, policy: Policy) -> bool:
    """Whether a copy of it may be kept: it is a parameter that is not being trained."""
    parameter = tensor if type(tensor) is nn.Parameter else view_base(tensor)
    if type(parameter) is not nn.Parameter or policy.mode == "off" or not tensor.is_cpu:
        return False
    if parameter.requires_grad and (torch.is_grad_enabled() or in_backward()):
        return False
    watch = _current(tensor, policy)
    watch.uses += 1
    if watch.obstacle is None:
        return watch.wasted < _CHANGING_FROM or watch.uses > 2 * _WORTH_USES
    watch.refusals += 1
    if watch.refusals % _REFUSED_USES == 0:
        watch.judged = None
    return False


def copy_of(tensor: Tensor, derivation: Derivation, policy: Policy) -> Tensor:
    """The kept copy of a steady weight. Raises `DeclinedError` if none can be made after all."""
    watch, key = _current(tensor, policy), (derivation.key, tensor.storage_offset())
    found = watch.copies.get(key)
    if found is not None:
        return found
    with _lock:
        if not watch.is_marked:
            watch.obstacle = _obstacle(tensor, policy)
        watch.obstacle = watch.obstacle or _prepare(watch, tensor, derivation.nbytes, policy)
        if watch.obstacle:
            raise DeclinedError(watch.obstacle)
        copies = watch.copies  # A write from now on replaces this table.
        found = copies[key] = pausing(derivation.make, tensor)
        watch.nbytes = sum(map(bytes_held, watch.copies.values()))
    return found


def kept_bytes(tensor: Tensor) -> int:
    """What the copies of a weight take, its move out of a file included."""
    watch = _watches.get(storage_id(tensor))
    return 0 if watch is None else _bytes_of(watch)


def why_passed_over(tensor: Tensor) -> str | None:
    watch = _watches.get(storage_id(tensor))
    if watch is None:
        return None
    is_changing = watch.wasted >= _CHANGING_FROM and watch.uses <= 2 * _WORTH_USES
    return watch.obstacle or (_CHANGING if is_changing else None)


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
            weakref.finalize(tensor.untyped_storage(), _watches.pop, key, None).atexit = False
            _watches[key] = _Watch()
        watch = _watches[key]
        was_written = _was_written(watch, tensor, policy)
        if was_written:
            watch.copies, watch.nbytes = {}, 0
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
