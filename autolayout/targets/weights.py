"""Packed copies of weights, each verified in each call by a stamp of what it was made from.

A stamp is a checksum of a weight's bytes, so it shows a write by any means. The weights themselves
are only read.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autolayout.errors import DeclinedError
from autolayout.hardware.devices import CPU, backend_for
from autolayout.hardware.memory import free_host_bytes
from autolayout.program.program import Packed
from autolayout.settings import Settings
from autolayout.support.strides import span
from autolayout.support.tables import BoundedTable, picker
from autolayout.targets.cpu.kernels.checksum import SUM_BYTES, Checksums
from autolayout.targets.runner import Runner
from autolayout.torch_api.cover import pausing
from autolayout.torch_api.dispatcher import without_autocast
from autolayout.torch_api.libraries import bytes_held
from autolayout.torch_api.modes import in_backward
from autolayout.torch_api.tensors import address_to_read, storage_id, view_base, write_count

_WORTH_USES = 4  # A weight that is written again before so many uses has not repaid a copy.
_CHANGING_FROM = 3  # Such writes in a row.
# A weight that is passed over is tried again after so many uses, and twice as many each time.
_FEWEST_REFUSALS, _MOST_REFUSALS = 8, 1024
_MAX_VERIFIED = 4096


class Policy(NamedTuple):
    mode: str  # The setting `weight_copies`.
    limit: int | None  # For all copies together, and as much again for a candidate's work.

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(settings: Settings, room: int | None) -> "Policy":
        """`room` is what a dispatched call's limit leaves. Else the setting's limit holds."""
        if room is None and (limit := settings.memory_limit) is not None:
            room = backend_for(CPU).allowed_bytes(limit)
        return Policy(settings.weight_copies, None if room is None else room // 2)


class Stamps:
    """Tells whether weights at fixed addresses have changed, by the means that a policy asks for.

    A trusted weight is stamped with its count of writes, unless it keeps none.
    """

    def __init__(self, weights: Sequence[Tensor], policy: Policy) -> None:
        if not all(map(_lies_in_its_storage, weights)):
            raise DeclinedError("a weight's memory was freed")
        is_counted = [policy.mode == "trusted" and not x.is_inference() for x in weights]
        self._counted = [at for at, is_so in enumerate(is_counted) if is_so]
        self._summed = [at for at, is_so in enumerate(is_counted) if not is_so]
        summed = [weights[at] for at in self._summed]
        self._sums = Checksums([(address_to_read(x), span(x) * x.itemsize) for x in summed])

    def read(self, weights: Sequence[Tensor]) -> tuple[bytes, list[int]]:
        return self._sums(), self._counted and [write_count(weights[at]) for at in self._counted]

    def of_each(self, reading: tuple[bytes, list[int]]) -> dict[int, Hashable]:
        """By a weight's position."""
        sums = [reading[0][at : at + SUM_BYTES] for at in range(0, len(reading[0]), SUM_BYTES)]
        return dict(zip(self._summed + self._counted, [*sums, *reading[1]], strict=True))


@dataclass(eq=False)
class _Record:
    """What is known of one storage."""

    stamps: dict[Hashable, Hashable] = field(default_factory=dict)  # By view.
    # Each with the states of all the weights that it was made from.
    copies: dict[Hashable, tuple[Tensor, object]] = field(default_factory=dict)
    nbytes: int = 0  # Of the copies.
    uses: int = 0  # Since the last write.
    wasted: int = 0  # Writes in a row that came too soon.


@dataclass
class _Refusal:
    reason: str
    policy: Policy
    uses_left: int


class _Verified(NamedTuple):
    stamps: Stamps
    reading: object
    copies: list[Tensor]
    young: list[_Record]  # Those whose uses are still counted.


_records: dict[int, _Record] = {}  # By `storage_id`, as are the refusals.
refusals: dict[int, _Refusal] = {}
# By a keeper and the addresses of its weights. It is emptied when any weight is written or freed.
_verified: BoundedTable[_Verified] = BoundedTable(_MAX_VERIFIED)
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
    return tensor if tensor.is_inference() and storage_id(tensor) in _records else None


def announce(parameters: Iterable[Tensor]) -> None:
    """A view of an inference tensor knows no base, so these are known by their storages."""
    for parameter in parameters:
        if type(parameter) is nn.Parameter and parameter.is_inference() and parameter.is_cpu:
            _record_of(parameter)


def is_steady(tensor: Tensor, policy: Policy) -> bool:
    """Whether a copy of it may be kept: it is a parameter that is not being trained."""
    parameter = parameter_of(tensor)
    if parameter is None:
        return False
    is_trained = parameter.requires_grad and (torch.is_grad_enabled() or in_backward())
    return not is_trained and may_copy(tensor, policy)


def may_copy(tensor: Tensor, policy: Policy) -> bool:
    """For any tensor that is meant to stay as it is. A refusal counts as a use."""
    if policy.mode == "off" or not tensor.is_cpu:
        return False
    refusal = refusals.get(storage_id(tensor)) if refusals else None
    if refusal is None or refusal.policy != policy:
        return True
    refusal.uses_left -= 1
    if refusal.uses_left <= 0:
        refusals.pop(storage_id(tensor), None)
        _record_of(tensor).stamps = {}  # What it was before says nothing about whether it rests.
    return False


class Keeper:
    """Gives the copies that a program wants of its inputs, whose shapes and strides are fixed.

    Raises `DeclinedError` if one cannot be made after all.
    """

    def __init__(self, wanted: Sequence[Packed], policy: Policy) -> None:
        positions = sorted({at for each in wanted for at in each.sources})
        self._weights_in = picker(positions)
        place = {at: index for index, at in enumerate(positions)}
        self._wanted = [(packed, [place[at] for at in packed.sources]) for packed in wanted]
        self._policy = policy
        self._name = object()  # Unlike an `id`, no later keeper gets it.

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        weights = self._weights_in(tensors)
        key = self._name, *map(address_to_read, weights)
        known = _verified.get(key)
        stamps = Stamps(weights, self._policy) if known is None else known.stamps
        reading = stamps.read(weights)
        if known is None or reading != known.reading:
            with _lock:
                known = _verified.remember(key, self._renewed(weights, stamps, reading))
        if known.young:
            for record in known.young:
                record.uses += 1
            known.young[:] = [x for x in known.young if x.uses <= _WORTH_USES]
        return known.copies

    def _renewed(
        self, weights: Sequence[Tensor], stamps: Stamps, reading: tuple[bytes, list[int]]
    ) -> _Verified:
        stamp_of, views = stamps.of_each(reading), list(map(_view_of, weights))
        records = list(map(_record_of, weights))
        keeps_changing = False
        for at, record in enumerate(records):
            if record.stamps.setdefault(views[at], stamp_of[at]) != stamp_of[at]:
                keeps_changing |= _note_write(weights[at], record, self._policy)
                record.stamps[views[at]] = stamp_of[at]
        if keeps_changing:
            raise DeclinedError("a weight keeps changing")
        copies, has_copied = [], False
        for packed, sources in self._wanted:
            record, key = records[sources[0]], (packed.key, views[sources[0]])
            state = [(storage_id(weights[at]), views[at], stamp_of[at]) for at in sources]
            if key not in record.copies or record.copies[key][1] != state:
                _require_room(weights[sources[0]], packed.nbytes, self._policy)
                made = pausing(_made, packed, [weights[at] for at in sources])
                record.copies[key], has_copied = (made, state), True
                record.nbytes = sum(bytes_held(copy) for copy, _ in record.copies.values())
            copies.append(record.copies[key][0])
        if has_copied and stamps.read(weights) != reading:  # The old values may yet come back.
            for record in records:
                record.copies, record.nbytes = {}, 0
            raise DeclinedError("a weight was written while it was copied")
        return _Verified(stamps, reading, copies, list(dict.fromkeys(records)))


def kept_for_trials(
    copies: dict[Hashable, Tensor], policy: Policy, wanted: Sequence[Packed]
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Like a `Keeper`, and at its cost, but the copies go when `copies` does."""
    stamps: dict[tuple[int, ...], Stamps] = {}
    readings: list[object] = []  # The last two.

    def copy_of(packed: Packed, sources: list[Tensor]) -> Tensor:
        if (key := (packed.key, *map(storage_id, sources))) not in copies:
            copies[key] = _made(packed, sources)
        return copies[key]

    def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
        weights = [tensors[at] for at in {at for each in wanted for at in each.sources}]
        if (addresses := tuple(map(address_to_read, weights))) not in stamps:
            stamps[addresses] = Stamps(weights, policy)
        readings[:] = *readings[-1:], stamps[addresses].read(weights)
        if readings[0] != readings[-1]:  # Another thread has written to a weight.
            copies.clear()
        return [copy_of(packed, [tensors[at] for at in packed.sources]) for packed in wanted]

    return fetch


def kept_bytes(tensor: Tensor) -> int:
    """What the copies of a weight take."""
    record = _records.get(storage_id(tensor))
    return 0 if record is None else record.nbytes


def why_passed_over(tensor: Tensor) -> str | None:
    refusal = refusals.get(storage_id(tensor))
    return None if refusal is None else refusal.reason


def _made(packed: Packed, weights: list[Tensor]) -> Tensor:
    with without_autocast():
        return Runner(packed.program, CPU, recycles=False)(weights)


def _view_of(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _lies_in_its_storage(tensor: Tensor) -> bool:
    end = (int(tensor.storage_offset()) + span(tensor)) * tensor.itemsize
    return end <= tensor.untyped_storage().nbytes()


def _record_of(tensor: Tensor) -> _Record:
    with _lock:
        if (key := storage_id(tensor)) not in _records:
            weakref.finalize(tensor.untyped_storage(), _forget, key).atexit = False
            _records[key] = _Record()
        return _records[key]


def _forget(key: int) -> None:
    _records.pop(key, None)
    refusals.pop(key, None)
    _verified.clear()


def _note_write(weight: Tensor, record: _Record, policy: Policy) -> bool:
    """Drop the copies of a storage. Returns whether it is passed over from now on."""
    _verified.clear()
    record.wasted = record.wasted + 1 if record.uses <= _WORTH_USES else 0
    record.stamps, record.copies, record.nbytes, record.uses = {}, {}, 0, 0
    if record.wasted < _CHANGING_FROM:
        return False
    uses = min(_FEWEST_REFUSALS << record.wasted - _CHANGING_FROM, _MOST_REFUSALS)
    refusals[storage_id(weight)] = _Refusal("it keeps changing", policy, uses)
    return True


def _require_room(weight: Tensor, nbytes: int, policy: Policy) -> None:
    kept = sum(record.nbytes for record in list(_records.values()))
    if policy.limit is None:
        fits = kept + 2 * nbytes <= free_host_bytes()
        reason = "copies would take over half of the free memory"
    else:
        fits, reason = kept + nbytes <= policy.limit, "its copy would not fit the memory limit"
    if not fits:
        refusals[storage_id(weight)] = _Refusal(reason, policy, _MOST_REFUSALS)
        raise DeclinedError(reason)
