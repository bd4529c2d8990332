"""A loop nest: real arithmetic on loads, whose results are stored or summed."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from autolayout.program.symbolic import Symbol
from autolayout.program.windows import Window

# A target takes these from a library. The number is that of their arguments.
_UNARY = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh erf erfc"
FUNCTIONS = dict.fromkeys(_UNARY.split(), 1) | dict.fromkeys(("atan2", "hypot", "pow", "fmod"), 2)
_COSTS = {"number": 0, "div": 4, "sqrt": 6} | dict.fromkeys(FUNCTIONS, 25)


class Jump(NamedTuple):
    """From the turn `cut` of a loop on, `amount` is added. A roll wraps around in this way."""

    loop: int
    cut: int
    amount: int


class Index(NamedTuple):
    """A function of the loops' counters: `start`, a step for each loop, and jumps."""

    start: int
    steps: tuple[int, ...]
    jumps: tuple[Jump, ...] = ()

    def is_constant(self) -> bool:
        return not any(self.steps)


def combined(start: int, factors: Sequence[int], indices: Sequence[Index], loops: int) -> Index:
    """`start`, and the sum of the indices times their factors."""
    steps, jumps = [0] * loops, list[Jump]()
    for factor, index in zip(factors, indices, strict=True):
        if type(factor) is Symbol or factor:
            start += factor * index.start
            steps = [step + factor * more for step, more in zip(steps, index.steps, strict=True)]
            jumps += [jump._replace(amount=factor * jump.amount) for jump in index.jumps]
    return Index(start, tuple(steps), tuple(jumps))


def key_of(value: Any) -> Hashable:
    """Of nested tuples of numbers. Hashing a symbol would fix it, so its name stands for it."""
    if isinstance(value, tuple):
        return tuple(map(key_of, value))
    return value.name if type(value) is Symbol else value


class Address(NamedTuple):
    """Elements of a buffer. The parts of complex numbers count as real ones."""

    slot: int
    dtype: torch.dtype
    at: Index


def addresses_of(window: Window, index: Sequence[Index], loops: int) -> list[Address]:
    """One, or those of the real and the imaginary part."""
    parts = 1 + window.dtype.is_complex
    at = combined(parts * window.offset, [parts * x for x in window.strides], index, loops)
    dtype = window.dtype.to_real()
    return [Address(window.slot, dtype, at._replace(start=at.start + x)) for x in range(parts)]


class Term(NamedTuple):
    """A `load` has an address for its source, and a `number` its value. Others read earlier terms.

    Each rounds once, as torch's operator does. Only `fma` may round less.
    """

    name: str
    operands: tuple[int, ...] = ()
    source: Any = None


class Terms:
    """Those of one nest, each once."""

    def __init__(self) -> None:
        self.listed: list[Term] = []
        self._places: dict[Hashable, int] = {}

    def add(self, term: Term) -> int:
        source = repr(term.source) if type(term.source) is float else key_of(term.source)
        at = self._places.setdefault((term.name, term.operands, source), len(self.listed))
        if at == len(self.listed):
            self.listed.append(term)
        return at


def cost_of(terms: Sequence[Term]) -> int:
    """In additions."""
    return sum([_COSTS.get(term.name, 1) for term in terms])


class Nest(NamedTuple):
    """Each turn makes all its loads before it stores."""

    dtype: torch.dtype  # Of the arithmetic: float32 or float64.
    sizes: tuple[int, ...]  # Of the loops, the outermost first.
    terms: tuple[Term, ...]
    results: tuple[tuple[int, Address], ...]  # Each term with where it goes.
    summed: int = 0  # So many of the last loops are reduced...
    reduction: str = "sum"  # ...by this, "amax" or "amin".

    def loads(self) -> list[Address]:
        return [term.source for term in self.terms if term.name == "load"]

    def stores(self) -> list[Address]:
        return [address for _, address in self.results]

    def with_loads(self, change: Callable[[Address], Address]) -> "Nest":
        terms = [x._replace(source=change(x.source)) if x.name == "load" else x for x in self.terms]
        return self._replace(terms=tuple(terms))

    def simplified(self) -> "Nest":
        """Without idle terms, and with neighbouring loops joined where all addresses allow it."""
        nest = self._without_idle_terms()
        indices = [x.at for x in (*nest.loads(), *nest.stores())]
        jumping = {jump.loop for index in indices for jump in index.jumps}
        kept, sizes = len(self.sizes) - self.summed, dict[int, int]()
        for loop, size in enumerate(self.sizes):
            is_free = loop not in (0, kept) and jumping.isdisjoint((loop - 1, loop))
            if is_free and all(x.steps[loop - 1] == x.steps[loop] * size for x in indices):
                size *= sizes.pop(loop - 1)
            sizes[loop] = size
        loops = list(sizes)

        def moved(address: Address) -> Address:
            start, steps, jumps = address.at
            jumps = tuple([jump._replace(loop=loops.index(jump.loop)) for jump in jumps])
            return address._replace(at=Index(start, tuple([steps[x] for x in loops]), jumps))

        return nest.with_loads(moved)._replace(
            sizes=tuple(sizes.values()),
            results=tuple([(term, moved(address)) for term, address in nest.results]),
            summed=sum(loop >= kept for loop in loops),
        )

    def _without_idle_terms(self) -> "Nest":
        needed = {term for term, _ in self.results}
        for at in reversed(range(len(self.terms))):
            needed.update(self.terms[at].operands if at in needed else ())
        places = {old: new for new, old in enumerate(sorted(needed))}
        terms = [
            self.terms[at]._replace(operands=tuple([places[x] for x in self.terms[at].operands]))
            for at in places
        ]
        results = [(places[term], address) for term, address in self.results]
        return self._replace(terms=tuple(terms), results=tuple(results))
