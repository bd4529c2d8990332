"""The plans of the same call in other buckets. They say what is worth trying in a new one."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autolayout.engine.plan import Cause, Decision, Plan
from autolayout.engine.spec.argument_spec import ArgumentSpec

NEAR = 2  # Buckets. One says little about tensors over four times as large.
FAR = 6  # The reach of what hardly depends on the size, such as a loss in a long call.
ANY_DISTANCE = 64  # For a graph, since a server's request must not wait for a search.

_MAX_NEIGHBOURS = 24


@dataclass(frozen=True)
class Neighbour:
    spec: ArgumentSpec
    decision: Decision
    # For each dimension of each tensor: by how many buckets ours is larger.
    steps: list[list[int]]

    @property
    def was_searched(self) -> bool:
        """Only such a plan is passed on, so that a choice does not drift from size to size."""
        return self.decision.cause not in (Cause.GUIDED, Cause.ADOPTED)

    def is_within(self, reach: int) -> bool:
        """Whether each tensor, and each of its dimensions, is at most so many buckets from ours.

        So 32x64 and 32x16 are within 2 of 8x64, and 32x128 and 64x8 are not.
        """
        return all(abs(n) <= reach for steps in self.steps for n in (*steps, sum(steps)))


@dataclass(frozen=True)
class Nearby:
    """Iterates over the plans whose specs differ from `spec` only in sizes, the nearest first."""

    spec: ArgumentSpec
    others: Sequence[ArgumentSpec]  # All that are stored for its function or equation.
    plan_of: Callable[[ArgumentSpec], Plan | None]

    def guide(self, reach: int = NEAR) -> Decision | None:
        """What spares this call a search: the decision of the nearest searched bucket in reach."""
        guides = (x for x in self if x.was_searched and x.is_within(reach))
        others = self if reach == ANY_DISTANCE else ()  # They may have crowded out a searched one.
        return next((x.decision for x in itertools.chain(guides, others)), None)

    def __iter__(self) -> Iterator[Neighbour]:
        rest, sizes, strides = _parts(self.spec)
        found = []
        for other in self.others:
            their_rest, their_sizes, their_strides = _parts(other)
            if their_rest == rest and their_sizes != sizes and other.machine == self.spec.machine:
                steps = [
                    list(map(operator.sub, *pair)) for pair in zip(sizes, their_sizes, strict=True)
                ]
                found.append(
                    (sum(abs(n) for each in steps for n in each), steps, their_strides, other)
                )
        found.sort(key=lambda entry: entry[:2])
        alike = (x for x in found if all(map(_lie_alike, strides, x[2])))
        for _, steps, _, other in itertools.islice(alike, _MAX_NEIGHBOURS):
            if (plan := self.plan_of(other)) is not None:
                yield Neighbour(other, plan.decision, steps)


@functools.lru_cache(maxsize=4096)
def _parts(spec: ArgumentSpec) -> tuple[dict[str, Any], list[list[int]], list[str]]:
    """The other fields with each tensor's rank; the numbers of its buckets; and its strides."""
    fields: dict[str, Any] = dict(sorted(spec.fields))
    sizes, strides = [], []
    for name in [name for name in fields if name.endswith(".sizes")]:
        sizes.append(
            [int(n).bit_length() for n in fields[name].split("x") if n.isdecimal() and len(n) < 20]
        )
        strides.append(fields.pop(name.removesuffix("sizes") + "strides", ""))
        fields[name] = len(sizes[-1])
    return fields, sizes, strides


def _lie_alike(ours: str, theirs: str) -> bool:
    """A spec leaves out the strides of dimensions of size 1, so only the others are compared."""
    first, second = ({x.partition(":")[0]: x for x in text.split()} for text in (ours, theirs))
    return [x for d, x in first.items() if d in second] == [
        x for d, x in second.items() if d in first
    ]
