"""Parses an equation into one canonical label per dimension. It takes torch's and opt_einsum's."""

import functools
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

_ELLIPSIS = "."
LETTERS = string.ascii_lowercase + string.ascii_uppercase
_FIRST_SYMBOL = "\xc0"  # Of `opt_einsum.get_symbol`, after the letters.
_SURROGATES = range(0xD800, 0xE000)
_BRIEF = 120


class EquationError(Exception):
    """The equation is malformed, or does not fit the operands."""

    def __init__(self, message: str, operand: int | None = None) -> None:
        super().__init__(message)
        self.operand = operand  # The one whose shape is at fault, if the equation is sound.


@dataclass(frozen=True)
class Equation:
    """Labels are renamed in order of appearance, and an ellipsis is written out."""

    text: str  # As typed.
    terms: tuple[str, ...]
    output: str
    canonical: str
    typed_names: dict[str, str] = field(compare=False)  # They follow from the rest.

    @property
    def suits_torch(self) -> bool:
        return self.text.isascii()

    @property
    def name(self) -> str:
        return brief(self.text)

    def sizes(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The size of each label. Size 1 broadcasts between operands, but not within one."""
        sizes: dict[str, int] = {}
        for index, (term, shape) in enumerate(zip(self.terms, shapes, strict=True)):
            for label, size in zip(term, shape, strict=True):
                if size != shape[term.index(label)]:
                    raise EquationError(
                        f"label {self.typed_names[label]!r} is repeated in operand {index}, of "
                        f"shape {tuple(shape)}, with sizes {shape[term.index(label)]} and {size}",
                        index,
                    )
                known = sizes.get(label, 1)
                if known == 1:
                    sizes[label] = size
                elif size not in (1, known):
                    raise self._mismatch(label, index, size, shapes)
        return sizes

    def _mismatch(
        self, label: str, index: int, size: int, shapes: Sequence[Sequence[int]]
    ) -> EquationError:
        first, known = next(
            (i, shapes[i][term.index(label)])
            for i, term in enumerate(self.terms)
            if label in term and shapes[i][term.index(label)] != 1
        )
        return EquationError(
            f"label {self.typed_names[label]!r} has size {known} in operand {first}, of shape "
            f"{tuple(shapes[first])}, but size {size} in operand {index}, of shape "
            f"{tuple(shapes[index])}; they must be equal, or 1 in one of two operands",
            index,
        )

    def as_typed(self, labels: str) -> str:
        return "".join(self.typed_names.get(label, "") for label in labels)


@functools.lru_cache(maxsize=4096)
def parse(text: str, ranks: tuple[int, ...]) -> Equation:
    """Parse `text` for operands with these numbers of dimensions."""
    left, arrow, right = text.partition("->")
    written = [_subscripts(part, f"operand {i}") for i, part in enumerate(left.split(","))]
    if len(written) != len(ranks):
        raise EquationError(f"it names {len(written)} operands, but {len(ranks)} were given")
    covered = [_covered(*entry) for entry in zip(range(len(ranks)), written, ranks, strict=True)]
    counts = Counter("".join(written).replace(_ELLIPSIS, ""))
    if arrow:
        output = _subscripts(right, "the output")
        for label in output.replace(_ELLIPSIS, ""):
            if label not in counts:
                raise EquationError(f"output label {label!r} is in no operand")
            if output.count(label) > 1:
                raise EquationError(f"label {label!r} appears more than once in the output")
    else:
        output = _ELLIPSIS + "".join(sorted(label for label, n in counts.items() if n == 1))

    names: dict[str, str] = {}

    def rename(term: str, dims: int) -> str:
        # The dimensions of an ellipsis are counted from the right, as they broadcast.
        hidden = [f"...[-{dims - dim}]" for dim in range(dims)]
        typed = [name for label in term for name in (hidden if label == _ELLIPSIS else [label])]
        return "".join(names.setdefault(name, symbol(len(names))) for name in typed)

    terms = tuple(map(rename, written, covered))
    output = rename(output, max(covered))
    canonical = f"{','.join(terms)}->{output}"
    return Equation(text, terms, output, canonical, {new: old for old, new in names.items()})


def brief(text: str) -> str:
    """A long equation is cut short for messages."""
    if len(text) <= _BRIEF:
        return text
    return f"{text[: _BRIEF // 2]} … {text[-_BRIEF // 4 :]}"


def symbol(index: int) -> str:
    """Beyond the letters, these sort as their indices do."""
    if index < len(LETTERS):
        return LETTERS[index]
    code = 0x100 + index
    return chr(code if code < _SURROGATES.start else code + len(_SURROGATES))


def _subscripts(text: str, where: str) -> str:
    pieces = text.split("...")
    if len(pieces) > 2:
        raise EquationError(f"{where} has more than one ellipsis")
    for character in "".join(pieces):
        if character == ".":
            raise EquationError(f"{where} has a '.' that is not part of an ellipsis")
        if character < _FIRST_SYMBOL and character not in LETTERS and character != " ":
            valid = "a-z, A-Z and the other symbols of opt_einsum.get_symbol"
            raise EquationError(f"{where} has the label {character!r}; labels are {valid}")
    return _ELLIPSIS.join(pieces).replace(" ", "")


def _covered(index: int, term: str, rank: int) -> int:
    """The number of dimensions under the operand's ellipsis."""
    named = len(term.replace(_ELLIPSIS, ""))
    if rank < named or (rank > named and _ELLIPSIS not in term):
        typed = term.replace(_ELLIPSIS, "...")
        raise EquationError(
            f"operand {index} has {rank} dimensions, but its labels {typed!r} name {named}", index
        )
    return rank - named
