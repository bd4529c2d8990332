"""What the lowerings of two inputs share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autolayout.errors import UnfitPlanError
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.reduce import summed
from autolayout.layers.steps.variant import Variant


@dataclass(frozen=True, slots=True)
class Matrices:
    """A step as a batch of matrix products. Each group of labels is ordered outermost first."""

    left: View
    right: View
    out: View
    batch: list[str]
    rows: list[str]
    columns: list[str]
    inner: list[str]


def two_inputs(builder: StepBuilder, step: Step) -> tuple[View, View]:
    """The inputs, each summed over the labels that only it has and that the output lacks."""
    if len(step.inputs) != 2:
        raise UnfitPlanError("this lowering takes two inputs")
    first, second = step.inputs
    first = summed(builder, first, step.output.union(second.strides))
    return first, summed(builder, second, step.output.union(first.strides))


def shared_sum(step: Step) -> set[str]:
    """The labels that are summed between two inputs. Empty for any other number of inputs."""
    if len(step.inputs) != 2:
        return set()
    return (step.inputs[0].strides.keys() & step.inputs[1].strides.keys()) - step.output


def following(builder: StepBuilder, views: Sequence[View]) -> list[str]:
    """All labels of the views: the largest one's in its order, inside those of the others."""
    order: list[str] = []
    for view in sorted(views, key=lambda view: -builder.usual_count(view.strides)):
        order = view.order(view.strides.keys() - order) + order
    return order


def as_matrices(
    builder: StepBuilder,
    step: Step,
    variant: Variant,
    inputs: tuple[View, View],
    copy: Callable[[View, View], View],
    pack: int,
) -> Matrices:
    """Group the labels, pack the inputs whose bit is set in `pack`, and place the output.

    A group follows the order of a tensor that is not copied, so that the copies conform to it.
    """
    left, right = inputs
    packs = [bool(pack & 1), bool(pack & 2)]
    if variant.swap:
        left, right, packs = right, left, packs[::-1]
    target = None if variant.buffered else step.target
    leaders = [view for view, packed in zip((left, right), packs, strict=True) if not packed]
    if len(leaders) == 2 and builder.usual_count(right.strides) > builder.usual_count(left.strides):
        leaders.reverse()
    leaders += [target, left, right] if target else [left, right]

    def ordered(labels: set[str]) -> list[str]:
        if len(labels) < 2:
            return list(labels)
        return next(view for view in leaders if view.strides.keys() >= labels).order(labels)

    shared = left.strides.keys() & right.strides.keys()
    batch, inner = ordered(shared & step.output), ordered(shared - step.output)
    rows, columns = ordered(left.strides.keys() - shared), ordered(right.strides.keys() - shared)

    def packed(view: View, free: list[str]) -> View:
        # A copy that keeps the innermost label innermost is several times faster.
        order = inner + free if view.innermost() in free else free + inner
        return copy(view, builder.new(batch + order))

    left = packed(left, rows) if packs[0] else left
    right = packed(right, columns) if packs[1] else right
    out = target or builder.new(batch + rows + columns)
    return Matrices(left, right, out, batch, rows, columns, inner)
