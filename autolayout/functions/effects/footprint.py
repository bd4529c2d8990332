"""Predicting the working memory of a call without making it."""

import weakref
from typing import Any

import torch

from autolayout.engine.spec.containers import map_tensors, tensors_in
from autolayout.functions.effects.watch import Watch
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.support.interrupts import own
from autolayout.torch_api.modes import faking_tensors, watching_operators
from autolayout.torch_api.schemas import written_arguments
from autolayout.torch_api.tensors import storage_id


class _Meter:
    """Counts the bytes of the storages that operators make, while they live."""

    def __init__(self) -> None:
        self.live: dict[int, int] = {}
        self.now = self.peak = 0

    def __call__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if operator.is_view:
            return result
        given = {storage_id(tensor) for tensor in tensors_in((args, kwargs))}
        for tensor in tensors_in(result):
            key = storage_id(tensor)
            if key not in given and key not in self.live:
                storage = tensor.untyped_storage()
                self.live[key] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, key)
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self.live.pop(key)

    def peak_beside(self, result: Any) -> int:
        kept = {storage_id(tensor) for tensor in tensors_in(result)}
        return self.peak - sum(self.live.get(key, 0) for key in kept)


def working_bytes(function: Function, call: Invocation) -> int | None:
    """The bytes that a call allocates apart from its result. None if it needs real values,
    or cannot be run that far without an effect.
    """
    meter = _Meter()
    try:
        with faking_tensors() as fake:
            stand_in = call.swapped({id(tensor): fake(tensor) for tensor in call.tensors})
            watch = Watch(function, stand_in, is_rehearsal=True)
            if watch.snapshot.distributed:
                return None

            def on_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                with watch.paused():  # With no fake argument, torch would really write to a buffer.
                    is_writing = bool(written_arguments(operator))
                    return meter(operator, map_tensors(args, fake) if is_writing else args, kwargs)

            with watching_operators(on_operator):
                result = watch.run(lambda: stand_in.apply(function))
            return None if watch.stopped else meter.peak_beside(result)
    except own(Exception):
        return None
    finally:
        torch.clear_autocast_cache()  # It may hold fake casts of real weights.


def measured_bytes(function: Function, call: Invocation) -> int:
    """What `working_bytes` would say, from a real run."""
    meter = _Meter()
    with watching_operators(meter):
        return meter.peak_beside(call.apply(function))
