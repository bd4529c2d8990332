"""Runs a function as a graph with nests, forced, beside the plain call."""

import contextlib

import torch

from autolayout.graph.log import GraphLog
from autolayout.program.operations import Library
from tests.data_kinds import assert_same_elements
from tests.graph.forcing import forced
from tests.marks import has_nests


def twin(x):
    if not isinstance(x, torch.Tensor):
        return x
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).clone()
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def flat(result):
    return [y for x in result for y in flat(x)] if isinstance(result, tuple | list) else [result]


class Fused:
    """Its `programs` are those that have given a result."""

    def __init__(self, function, programs, dynamic):
        torch.compiler.reset()
        self.plain, self.programs, self.log = function, programs, GraphLog()
        self.function = torch.compile(function, backend="autolayout", dynamic=dynamic)

    def check(self, *args, roundings=0, scaled=False, runs=True, label=""):
        """The results and the arguments afterwards must be those of the plain call.

        Without `roundings`, bit for bit. `scaled` measures errors by the largest element.
        """
        ours, theirs, count = list(map(twin, args)), list(map(twin, args)), len(self.programs)
        got = flat([self.log.record(lambda: self.function(*ours)), ours])
        want = flat([self.plain(*theirs), theirs])
        assert runs in (None, len(self.programs) - count), (
            label,
            [x.reason for x in self.log.plans],
        )
        for at, (x, y) in enumerate(zip(got, want, strict=True)):
            if not isinstance(y, torch.Tensor):
                assert x == y, label
                continue
            live = [dim for dim, size in enumerate(y.shape) if size > 1]
            assert [x.stride(dim) for dim in live] == [y.stride(dim) for dim in live], (label, at)
            assert [x is z for z in got] == [y is z for z in want], (label, at)
            terms = (
                y.abs().nan_to_num(0, 0).max().expand(y.shape)
                if scaled and y.dtype != torch.bool
                else None
            )
            exact = {"roundings": roundings, "signed_zeros": not scaled, "terms": terms}
            assert_same_elements(x, y, **exact, label=f"{label} {at}")

    def nests(self):
        """In the first program, which has no template."""
        return sum(
            getattr(getattr(x, "kernel", 0), "name", 0) == "nest" for x in self._operations()
        )

    def calls_of_torch(self):
        return sum(type(x) is Library for x in self._operations())

    def _operations(self):
        return self.programs[0].program.operations


@contextlib.contextmanager
def fused(function, dynamic=False, compiled=True):
    with forced(compiled=compiled) as programs, torch._dynamo.config.patch(specialize_float=True):
        made = Fused(function, programs, dynamic)
        yield made
    if compiled and has_nests and programs:
        assert any(x.name == "nest" for bound in programs for x in bound.kernels())
