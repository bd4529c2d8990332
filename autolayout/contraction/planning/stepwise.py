"""The plain call of an equation whose labels torch does not take: torch's einsum for each step."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from autolayout.contraction.planning.equation import LETTERS, Equation
from autolayout.contraction.planning.paths import Path, walk
from autolayout.program.call import Call, named
from autolayout.torch_api.einsum import einsum_along

_Step = tuple[str, tuple[int, ...], int]  # An equation, the numbers of its inputs and its output.


def stepwise(equation: Equation, shapes: Sequence[Sequence[int]], path: Path) -> Call:
    """For operands of these shapes. Their dtypes are promoted, and the result is contiguous."""
    terms = [
        "".join([label for label, size in zip(term, shape, strict=True) if size != 1])
        for term, shape in zip(equation.terms, shapes, strict=True)
    ]
    squeezes = [len(x) < len(whole) for x, whole in zip(terms, equation.terms, strict=True)]
    sizes = equation.sizes(shapes)
    output = "".join([label for label in equation.output if sizes[label] != 1])
    shape, steps = [sizes[label] for label in equation.output], list[_Step]()
    for made, step in enumerate(walk(list(terms), output, path), len(terms)):
        first, *others = step.numbers
        for number, other in [(first, *others), (*others, first)] if others else ():
            # Within a product, a sum would widen one integer factor and not the other.
            shared = "".join([x for x in terms[number] if x in step.output or x in terms[other]])
            if shared != terms[number]:
                shared = "".join(dict.fromkeys(shared))
                steps.append((in_letters([terms[number]], shared), (number,), number))
                terms[number] = shared
        inputs = [terms[number] for number in step.numbers]
        kept = "".join([x for x in dict.fromkeys("".join(inputs)) if x in step.output])
        terms.append(output if made == len(shapes) + len(path) - 1 else kept)
        steps.append((in_letters(inputs, terms[-1]), step.numbers, made))
    return named(_run, squeezes, steps, shape)


def _run(squeezes: list[bool], steps: list[_Step], shape: list[int], *operands: Tensor) -> Tensor:
    dtype = promoted([x.dtype for x in operands])
    given = zip(operands, squeezes, strict=True)
    held = dict(enumerate([(x.squeeze() if ones else x).to(dtype) for x, ones in given]))
    for text, numbers, made in steps:
        result = einsum_along(text, [held.pop(number) for number in numbers], None)
        held[made] = result if dtype.is_floating_point else result.to(dtype)
    return held.popitem()[1].contiguous().view(shape)


def in_letters(inputs: Sequence[str], output: str) -> str:
    """One step as torch takes it.

    >>> in_letters(["ÀÁ", "Áz"], "zÀ")
    'ab,bc->ca'
    """
    letters = dict(zip(dict.fromkeys("".join(inputs)), LETTERS, strict=False))
    return "".join([letters.get(x, x) for x in f"{','.join(inputs)}->{output}"])


def promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    dtype = dtypes[0]
    return dtype if len(set(dtypes)) == 1 else functools.reduce(torch.promote_types, dtypes)
