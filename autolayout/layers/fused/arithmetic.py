"""Torch's elementwise operators as terms of a nest, with its formulas and in its order.

>>> terms = Terms()
>>> x = Real.of(terms, "load", source="x")
>>> result = apply("rsqrt", [x], torch.float32, terms)
>>> [term.name for term in terms.listed]
['load', 'sqrt', 'number', 'div']
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autolayout.layers.fused.nest import FUNCTIONS, Term, Terms, cost_of

_MASKS = ("lt", "le", "eq", "ne", "and", "or", "not")  # The terms that give truths.
_MAX_POWER = 16  # Up to here, products are as exact as the rounding of the base allows.


def _binary(name: str, is_swapped: bool = False) -> Callable[[Any, Any], "Real"]:
    return lambda x, y: _term(name, y, x) if is_swapped else _term(name, x, y)


class Real:
    """A term: a number or a truth."""

    __slots__ = ("at", "terms")

    def __init__(self, terms: Terms, at: int) -> None:
        self.terms, self.at = terms, at

    @classmethod
    def of(cls, terms: Terms, name: str, *operands: int, source: Any = None) -> "Real":
        return cls(terms, terms.add(Term(name, operands, source)))

    def is_truth(self) -> bool:
        return self.terms.listed[self.at].name in _MASKS

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    __and__, __or__ = _binary("and"), _binary("or")
    equals, differs = _binary("eq"), _binary("ne")

    def __neg__(self) -> "Real":
        return _term("neg", self)

    def __abs__(self) -> "Real":
        return _term("abs", self)

    def __invert__(self) -> "Real":
        return _term("not", self)


class Complex(NamedTuple):
    re: Real
    im: Real


def _term(name: str, *operands: Any) -> Real:
    terms = next(x.terms for x in operands if type(x) is Real)
    given = [x if type(x) is Real else Real.of(terms, "number", source=x) for x in operands]
    return Real.of(terms, name, *[x.at for x in given])


_where, _sqrt, _round = (functools.partial(_term, x) for x in ("where", "sqrt", "round"))
_exp, _sin, _cos = (functools.partial(_term, x) for x in ("exp", "sin", "cos"))


def _real(value: Any, terms: Terms) -> Real:
    if type(value) is not Real:
        return Real.of(terms, "number", source=float(value) if type(value) is bool else value)
    return _where(value, 1.0, 0.0) if value.is_truth() else value


def _complex(value: Any, terms: Terms) -> Complex:
    parts = (value.real, value.imag) if type(value) is complex else (value, 0.0)
    return value if type(value) is Complex else Complex(*[_real(x, terms) for x in parts])


def _truth(value: Any, terms: Terms) -> Real:
    return value if type(value) is Real and value.is_truth() else _real(value, terms).differs(0.0)


def converted(value: Any, dtype: torch.dtype, terms: Terms) -> Any:
    """A term or a number of Python's, as the kind of value that `dtype` holds."""
    convert = _truth if dtype == torch.bool else _complex if dtype.is_complex else _real
    return convert(value, terms)


def parts_of(value: Real | Complex) -> Sequence[Real]:
    """What is stored of it."""
    return value if isinstance(value, Complex) else [_real(value, value.terms)]


def _maximum(x: Real, y: Real) -> Real:
    return _where((x < y) | y.differs(y), y, x)


def _minimum(x: Real, y: Real) -> Real:
    return _where((y < x) | y.differs(y), y, x)


def _floor(x: Real) -> Real:
    return _where(_round(x) > x, _round(x) - 1.0, _round(x))


def _remainder(x: Real, y: Real) -> Real:
    rest = _term("fmod", x, y)
    return _where(((rest < 0.0) & (y > 0.0)) | ((rest > 0.0) & (y < 0.0)), rest + y, rest)


def _by_squaring(x: Any, exponent: int, times: Callable[[Any, Any], Any]) -> Any:
    if exponent == 1:
        return x
    root = _by_squaring(x, exponent // 2, times)
    return times(times(root, root), x) if exponent % 2 else times(root, root)


def _power(x: Real, exponent: Any) -> Real:
    if type(exponent) is Real or not 0 < abs(exponent) <= _MAX_POWER or 2 * exponent % 1:
        return _term("pow", x, exponent)
    if exponent % 1 and abs(exponent) > 1:  # As `pow`, it takes -0 for 0, and -inf for inf.
        x = _where(x.equals(-math.inf), math.inf, x + 0.0)
    if exponent > 0:
        return _positive_power(x, exponent)
    if exponent in (-0.5, -1, -2):
        return 1.0 / _positive_power(x, -exponent)
    first = max(-exponent // 2, 1)  # The whole could overflow where its inverse is subnormal.
    return 1.0 / _positive_power(x, first) / _positive_power(x, -exponent - first)


def _positive_power(x: Real, exponent: float) -> Real:
    factors = [_by_squaring(x, int(exponent), Real.__mul__)] if exponent >= 1 else []
    return functools.reduce(Real.__mul__, factors + ([_sqrt(x)] if exponent % 1 else []))


def _times(x: Complex, y: Complex) -> Complex:
    return Complex(x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re)


def _quotient(x: Complex, y: Complex) -> Complex:
    """By Smith's method, which does not square the divisor."""
    is_flat, is_zero = abs(y.re) >= abs(y.im), y.re.equals(0.0) & y.im.equals(0.0)
    large, small = _where(is_flat, y.re, y.im), _where(is_flat, y.im, y.re)
    first, second = _where(is_flat, x.re, x.im), _where(is_flat, x.im, x.re)
    ratio = _where(is_zero, 0.0, small / large)
    scale = 1.0 / _where(is_zero, 0.0, large + small * ratio)
    re = _where(is_zero, x.re, first + second * ratio)
    im = _where(is_zero, x.im, _where(is_flat, second - first * ratio, first * ratio - second))
    return Complex(re * scale, im * scale)


def _exponential(z: Complex) -> Complex:
    """With the special cases of C. It takes `exp` in halves, lest that overflow too early."""
    half, is_lost = _exp(z.re * 0.5), ~(abs(z.im) < math.inf)
    re, im = half * _cos(z.im) * half, _where(z.im.equals(0.0), z.im, half * _sin(z.im) * half)
    is_zero = is_lost & z.re.equals(-math.inf)
    re = _where(is_lost & z.re.equals(math.inf), math.inf, re)
    return Complex(_where(is_zero, 0.0, re), _where(is_zero, 0.0, im))


def add_product(total: Any, x: Any, y: Any) -> Any:
    """As in a matrix product, which may round a product and a sum at once."""
    if type(total) is Real:
        return _term("fma", x, y, total)
    re = add_product(add_product(total.re, x.re, y.re), -x.im, y.im)
    return Complex(re, add_product(add_product(total.im, x.re, y.im), x.im, y.re))


_OF_TRUTHS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "and": Real.__and__,
    "or": Real.__or__,
    "not": Real.__invert__,
}
_OF_REALS: dict[str, Callable[..., Any]] = {
    **{x: functools.partial(_term, x) for x in (*FUNCTIONS, "add", "sub", "mul", "div", "neg")},
    **{x: functools.partial(_term, x) for x in ("abs", "sqrt", "round", "lt", "le", "eq", "ne")},
    **dict.fromkeys(("copy", "real", "conj"), lambda x: x),
    "gt": Real.__gt__,
    "ge": Real.__ge__,
    "where": _where,
    "pow": _power,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / _sqrt(x),
    "sigmoid": lambda x: 1.0 / (1.0 + _exp(-x)),
    "maximum": _maximum,
    "minimum": _minimum,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": lambda x: _where(x < 0.0, -_floor(-x), _floor(x)),
    "sign": lambda x: _where(x > 0.0, 1.0, _where(x < 0.0, -1.0, 0.0)),
    "remainder": _remainder,
    "complex": Complex,
    "polar": lambda size, angle: Complex(size * _cos(angle), size * _sin(angle)),
}
_OF_COMPLEX: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    # Torch multiplies the second operand by `alpha`, and 0 times infinity makes a NaN.
    "add": lambda x, y: _sum(x, _times(_complex(1.0, x.re.terms), y)),
    "sub": lambda x, y: _sum(x, _times(_complex(-1.0, x.re.terms), y)),
    "mul": _times,
    "div": _quotient,
    "reciprocal": lambda x: _quotient(_complex(1.0, x.re.terms), x),
    "neg": lambda x: Complex(-x.re, -x.im),
    "conj": lambda x: Complex(x.re, -x.im),
    "real": lambda x: x.re,
    "imag": lambda x: x.im,
    "abs": lambda x: _term("hypot", *x),
    "angle": lambda x: _term("atan2", x.im, x.re),
    "exp": _exponential,
    "pow": lambda x, exponent: _by_squaring(x, int(exponent), _times),
    "where": lambda truth, x, y: Complex(_where(truth, x.re, y.re), _where(truth, x.im, y.im)),
}


def _sum(x: Any, y: Any) -> Any:
    return Complex(x.re + y.re, x.im + y.im) if type(x) is Complex else x + y


REDUCTIONS = {"sum": _sum, "amax": _maximum, "amin": _minimum}


def _table(dtype: torch.dtype) -> dict[str, Callable[..., Any]]:
    return _OF_TRUTHS if dtype == torch.bool else _OF_COMPLEX if dtype.is_complex else _OF_REALS


def has_operator(name: str, dtype: torch.dtype) -> bool:
    return name in _table(dtype)


def apply(name: str, operands: Sequence[Any], dtype: torch.dtype, terms: Terms) -> Any:
    """The operands are terms or numbers. `dtype` is the one to which torch converts them."""
    kinds: list[Any] = [dtype] * len(operands)
    if name == "where":
        kinds[0] = torch.bool
    if name == "pow" and type(operands[1]) in (int, float):
        kinds[1] = None
    pairs = zip(operands, kinds, strict=True)
    return _table(dtype)[name](*[converted(x, kind, terms) if kind else x for x, kind in pairs])


@functools.lru_cache(maxsize=1024)
def terms_of(name: str, numbers: tuple[Any, ...], dtype: torch.dtype) -> tuple[int, int]:
    """How many terms an operator adds, and their cost. None stands for an operand that varies."""
    terms = Terms()
    loads = [Real.of(terms, "load", source=at) for at in range(len(numbers))]
    pairs = zip(loads, numbers, strict=True)
    apply(name, [load if x is None else x for load, x in pairs], dtype, terms)
    own = [term for term in terms.listed if term.name not in ("load", "number")]
    return len(own), cost_of(own)
