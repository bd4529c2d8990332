"""Checks an equation against shapes, without torch, so that a wrong file fails before any work."""

import re
from collections.abc import Sequence

from autolayout.files.json_text import quoted

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def check_equation(equation: str, shapes: Sequence[Sequence[int]]) -> None:
    """Raise a `ValueError` that names the field at fault, if there is one."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    for term in (*terms, output):
        if not _TERM.fullmatch(term):
            raise ValueError(
                f'field "equation": {quoted(term)} must be letters, with at most one "..."'
            )
    if len(terms) != len(shapes):
        raise ValueError(
            f'field "shapes": {len(shapes)} given, but the equation has {len(terms)} operands'
        )
    sizes: dict[str, int] = {}
    for index, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        for label, size in zip(_labels(term, len(shape), index), shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ValueError(
                    f'field "shapes[{index}]": {label} has size {size} here '
                    f"and {sizes[label]} before"
                )
    for label in output.replace("...", ""):
        if label not in inputs or output.count(label) > 1:
            cause = "appears twice" if label in inputs else "is in no operand"
            raise ValueError(f'field "equation": the output label {label} {cause}')


def _labels(term: str, rank: int, index: int) -> list[str]:
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not dots):
        raise ValueError(
            f'field "shapes[{index}]": it has {rank} dimensions, which do not fit {quoted(term)}'
        )
    return [*before, *(f'dimension {n} of "..."' for n in range(-spare, 0)), *after]
