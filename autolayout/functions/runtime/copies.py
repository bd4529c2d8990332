"""Copies of tensors in other stride orders, and writes that go back to the originals."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.arguments import extras_of
from autolayout.engine.spec.containers import swap_tensors
from autolayout.functions.effects import output_graph
from autolayout.functions.invocation import Invocation
from autolayout.hardware.allocation import copy_strided
from autolayout.support.strides import Order, dense_strides, is_inflated, span
from autolayout.torch_api.profiling import logger, named_range
from autolayout.torch_api.tensors import negative_view, write_count

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_pinned(tensor: Tensor) -> bool:
    """Asks without starting CUDA."""
    return tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned()


def copy_in_order(tensor: Tensor, order: Order, what: str) -> Tensor:
    """A dense copy in `order`, with the same lazy bits. It shows in the log and the profiler."""
    if tensor.is_conj():
        return copy_in_order(tensor.conj(), order, what).conj()
    if tensor.is_neg():
        return negative_view(copy_in_order(negative_view(tensor), order, what))
    logger.debug("copying %s: %d bytes", what, tensor.numel() * tensor.element_size())
    with named_range("copy"):
        return copy_strided(tensor, dense_strides(tensor.shape, order))


@contextlib.contextmanager
def counting_writes() -> Iterator[None]:
    """Make ordinary tensors, which count the writes to them, also in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


def memory_of(tensor: Tensor) -> Tensor:
    """The elements that a tensor reads, without repeats, unknown to autograd."""
    data = tensor.data
    return data.as_strided((span(data),), (1,)) if is_inflated(data) else data


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Put back what `memory_of(tensor).clone()` saved."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        memory_of(tensor).copy_(saved)


def fingerprint(tensor: Tensor) -> int | None:
    """Shows writes that bypass torch, such as those of NumPy or of an extension's kernel."""
    integer = _INTEGERS.get(tensor.element_size())
    if integer is None or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        return None
    bits = memory_of(tensor).view(integer)
    if not bits.numel():
        return 0
    # The sum wraps around, and so may miss a change to every element that the maximum shows.
    return hash((int(bits.sum(dtype=integer)), int(bits.amax())))


@dataclass(frozen=True)
class CopyStep:
    name: str
    position: int  # In `Invocation.tensors`.
    order: Order


class Copies:
    """The copies of one call's arguments."""

    def __init__(self, call: Invocation, steps: tuple[CopyStep, ...]) -> None:
        self.originals = [call.tensors[step.position] for step in steps]
        self.tensors: list[Tensor] = []
        if steps:
            with counting_writes():
                for original, step in zip(self.originals, steps, strict=True):
                    self.tensors.append(copy_in_order(original, step.order, step.name))
                    self.tensors[-1].__dict__.update(original.__dict__)
        self.call = call.swapped(dict(zip(map(id, self.originals), self.tensors, strict=True)))
        self._before = [(write_count(copy), copy.grad_fn) for copy in self.tensors]

    def written(self) -> list[int]:
        """Which of the copies were written to."""
        pairs = enumerate(zip(self.tensors, self._before, strict=True))
        return [index for index, (copy, (writes, _)) in pairs if write_count(copy) != writes]

    def fingerprints(self) -> list[int | None]:
        return [fingerprint(copy) for copy in self.tensors]

    def changed_since(self, fingerprints: list[int | None]) -> list[int]:
        """Which of the copies have other values now, by whatever means."""
        return [i for i, now in enumerate(self.fingerprints()) if now != fingerprints[i]]

    def marked(self) -> str | None:
        """What the function has put on a copy, and meant for the argument."""
        for copy in self.tensors:
            if copy.requires_grad and output_graph.is_hooked(copy):
                return "it puts a hook or retain_grad on an argument"
            if copy.__dict__ and extras_of(copy):
                return "it sets an attribute of an argument"
        return None

    def write_back(self, result: Any, indices: list[int]) -> Any:
        """Make the writes to copies in the caller's tensors, and return those in their place."""
        for original, copy in zip(self.originals, self.tensors, strict=True):
            original.__dict__.update(copy.__dict__)
        for index in indices:
            copy = self.tensors[index]
            with torch.set_grad_enabled(copy.grad_fn is not self._before[index][1]):
                self.originals[index].copy_(copy)
        return swap_tensors(result, {id(self.tensors[i]): self.originals[i] for i in indices})
