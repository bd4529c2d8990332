"""A contraction in two stages, with the intermediate between them in a file."""

from dataclasses import replace
from typing import NamedTuple

from autolayout.contraction.planning.equation import parse
from autolayout.contraction.planning.paths import Path, left_to_right, walk
from autolayout.contraction.planning.problem import Operand, Problem
from autolayout.support.strides import dense_strides


class Stage(NamedTuple):
    numbers: list[int]  # Of its operands. In the second, the intermediate follows them.
    problem: Problem


def inside_out(problem: Problem) -> Path:
    """The largest operand takes in the others, first those that meet its innermost labels.

    Its outermost labels are then free for longest, and blocks along those are unbroken.
    """
    operands = problem.operands
    largest = max(range(len(operands)), key=lambda i: operands[i].nbytes())
    strides = operands[largest].live_strides()

    def nearest(i: int) -> float:
        return min([strides.get(x, float("inf")) for x in operands[i].labels], default=0)

    order = [largest, *sorted(set(range(len(operands))) - {largest}, key=nearest)]
    steps = left_to_right(len(order))
    return tuple([tuple([order[i] if i < len(order) else i for i in step]) for step in steps])


def stages(problem: Problem, path: Path, index: int) -> tuple[Stage, Stage]:
    """The first makes the output of step `index`, and the second the result."""
    count = len(problem.operands)
    leaves = [[i] for i in range(count)]
    for step in path[: index + 1]:
        leaves.append([leaf for number in step for leaf in leaves[number]])
    first = sorted(leaves[-1])
    second = sorted(set(range(count)) - set(first))
    inputs = [problem.operands[i] for i in first]
    kept = list(walk(problem.equation.terms, problem.result.labels, path))[index].output
    # The labels of the largest input stay outermost, so that its blocks give unbroken ones.
    large = max(inputs, key=Operand.nbytes).live_strides()
    labels = "".join(
        sorted(kept, key=lambda x: (-large.get(x, 0), problem.result.labels.find(x), x))
    )
    sizes = [
        max(n for x in inputs for y, n in zip(x.labels, x.shape, strict=True) if y == label)
        for label in labels
    ]
    strides = dense_strides(sizes, range(len(sizes)))
    scratch = Operand(
        labels, tuple(sizes), strides, problem.result.dtype, problem.device, mapped=True
    )
    rest = [*(problem.operands[i] for i in second), scratch]
    return Stage(first, _part(problem, inputs, scratch)), Stage(
        second, _part(problem, rest, problem.result)
    )


def _part(whole: Problem, operands: list[Operand], result: Operand) -> Problem:
    text = f"{','.join(x.labels for x in operands)}->{result.labels}"
    equation = parse(text, tuple([len(x.labels) for x in operands]))
    named = [replace(x, labels=term) for x, term in zip(operands, equation.terms, strict=True)]
    sizes, result = (
        equation.sizes([x.shape for x in named]),
        replace(result, labels=equation.output),
    )
    return Problem(equation, tuple(named), result, sizes, whole.device, whole.dtype, whole.threads)
