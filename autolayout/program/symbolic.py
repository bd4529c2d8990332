"""Traces arithmetic on sizes, so that it can be repeated for other sizes in microseconds.

A `Symbol` computes like its number, and writes each step on a tape. A comparison leaves a guard
there. The tape becomes a straight-line function, which returns what the traced one would, or None
if a guard fails:

>>> def strides(numbers):
...     rows, columns = numbers
...     return (2 * columns, 1) if columns > 4 else (1, rows)
>>> fill = trace(strides, (5, 7), varying={1})
>>> fill(5, 9), fill(5, 3), fill(6, 9)
((18, 1), None, None)

That function is, in effect: `if n0 == 5 and n1 > 4: return (2 * n1, 1)`.
"""

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any, TypeVar

from autolayout.support.interrupts import finishing

F = TypeVar("F", bound=Callable[..., Any])

_MAX_STEPS = 4000  # Running a longer tape would gain little over the traced function.
_VARIABLE = re.compile(r"\bv\d+\b")


_coarse_tapes: set["_Tape"] = set()  # Those that are being written.


class _TapeFullError(Exception):
    pass


class Filler(functools.partial[Any]):
    """The function of a tape. It can be pickled by a pickler that takes code."""

    def __reduce__(self) -> tuple[Any, ...]:
        function: Any = self.func
        constants = {name: x for name, x in function.__globals__.items() if name[0] == "c"}
        return _filler, (function.__code__, constants)


def _filler(code: CodeType, constants: dict[str, Any]) -> Filler:
    return Filler(FunctionType(code, {"__builtins__": __builtins__, **constants}))


class _Tape:
    """Python source in the making. It holds integers and names of its own, and no other text."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._by_repr: dict[str, Any] = {}
        self.steps: dict[str, str | None] = {}  # Each expression's variable; None for a guard.
        self.constants: dict[str, Any] = {}

    def text(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return value.name
        if type(value) is int:
            return f"({value})"
        self.constants[name := f"c{id(value)}"] = value
        return name

    def assign(self, expression: str) -> str:
        if len(self.steps) > self._max_steps:
            raise _TapeFullError
        return self.steps.setdefault(expression, f"v{len(self.steps)}") or ""

    def guard(self, condition: str, outcome: bool) -> bool:
        self.steps[f"not {condition}" if outcome else condition] = None
        return outcome

    def rebuild(self, value: Any, by_value: bool = False) -> str:
        """The source of a tree of tuples, lists, dicts and dataclasses with symbols in it.

        With `by_value`, constants that print alike are one, so that equal steps are one too.
        """
        if (kind := type(value)) is Symbol:
            return value.name
        if not _has_symbols(value):
            return self.text(self._by_repr.setdefault(repr(value), value) if by_value else value)
        parts = [self.rebuild(item, by_value) for item in _items(value)]
        if isinstance(value, dict):
            keys = [self.rebuild(key, by_value) for key in value]
            parts = [f"{key}: {part}" for key, part in zip(keys, parts, strict=True)]
        joined = ", ".join(parts)
        if isinstance(value, tuple) and kind is not tuple:  # Faster than a named tuple's own way.
            return self.assign(f"tuple.__new__({self.text(kind)}, ({joined},))")
        for base, form in ((tuple, f"({joined},)"), (list, f"[{joined}]"), (dict, f"{{{joined}}}")):
            if isinstance(value, base):
                return self.assign(form if kind is base else f"{self.text(kind)}({form})")
        return self.assign(f"{self.text(kind)}({joined})")

    def symbols_for(self, value: Any, name: str) -> Any:
        """A number, None or nested tuples of those, as the variable of this name holds them."""
        if value is None or isinstance(value, tuple):
            self.guard(f"{name} is None", value is None)
        if not isinstance(value, tuple):
            return None if value is None else Symbol(self, value, name)
        items = [self.symbols_for(x, self.assign(f"{name}[{at}]")) for at, x in enumerate(value)]
        return tuple.__new__(type(value), items)

    def function(self, count: int, result: str) -> Filler:
        """The tape as a function of `count` numbers, without the steps that nothing needs."""
        lines, needed = [f"return {result}"], {result}
        for expression, variable in reversed(self.steps.items()):
            if variable is None or variable in needed:
                needed.update(_VARIABLE.findall(expression))
                lines.append(
                    f"{variable} = {expression}" if variable else f"if {expression}: return"
                )
        lines.append(f"def fill({', '.join(f'n{index}' for index in range(count))}):")
        exec("\n    ".join(reversed(lines)), self.constants)
        return Filler(self.constants.pop("fill"))


def _items(value: Any) -> Iterable[Any]:
    if type(value) is slice:
        return value.start, value.stop, value.step
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, tuple | list) else ()


def _has_symbols(value: Any) -> bool:
    kind = type(value)
    return kind is not int and (kind is Symbol or any(map(_has_symbols, _items(value))))


def _tape_in(value: Any) -> _Tape | None:
    return (
        value.tape
        if type(value) is Symbol
        else next(filter(None, map(_tape_in, _items(value))), None)
    )


def untraced(value: Any) -> Any:
    """A tree with the numbers that its symbols have on the tape. That leaves no guard."""
    if type(value) is Symbol or not _has_symbols(value):
        return value.value if type(value) is Symbol else value
    items = list(map(untraced, _items(value)))
    if isinstance(value, tuple):
        return tuple.__new__(type(value), items)
    if isinstance(value, dict):
        return type(value)(zip(value, items, strict=True))
    return type(value)(items) if isinstance(value, list) else type(value)(*items)


def one_step(function: F) -> F:
    """Make a pure function of sizes one step of a coarse tape, so that it leaves no guards.

    It returns a number, None, or nested tuples of those, whose lengths do not depend on the sizes.

    >>> larger = one_step(max)
    >>> trace(lambda x: larger(x[0], 4) + 1, [2], {0}, is_coarse=True)(9)
    10
    """

    @functools.wraps(function)
    def step(*args: Any) -> Any:
        if not _coarse_tapes or (tape := _tape_in(args)) not in _coarse_tapes:
            return function(*args)
        assert tape is not None
        given = ", ".join([tape.rebuild(x, by_value=True) for x in args])
        return tape.symbols_for(
            function(*untraced(args)), tape.assign(f"{tape.text(step)}({given})")
        )

    return step  # type: ignore[return-value]


def largest(numbers: Sequence[Any]) -> Any:
    """Their maximum, without a guard."""
    if len(distinct := {getattr(x, "name", x): x for x in numbers}) == 1 or not _has_symbols(
        numbers
    ):
        return max(distinct.values())
    tape, values = _tape_in(numbers), list(distinct.values())
    assert tape is not None
    return Symbol(
        tape, max(untraced(values)), tape.assign(f"max({', '.join(map(tape.text, values))})")
    )


def _operator(sign: str, compute: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    neutral = {"+": 0, "*": 1}.get(sign)

    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        if type(other) is int and other == 0 and sign == "*":
            return 0
        tape, pair = self.tape, (other, self) if reflected else (self, other)
        value = compute(*[x.value if isinstance(x, Symbol) else x for x in pair])
        texts = list(map(tape.text, pair))
        expression = f" {sign} ".join(sorted(texts) if sign in ("+", "*", "==", "!=") else texts)
        if isinstance(value, bool):
            return value if texts[0] == texts[1] else tape.guard(expression, value)
        return Symbol(tape, value, tape.assign(expression))

    return method


def _both_ways(sign: str, compute: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(sign, compute), _operator(sign, compute, reflected=True)


class Symbol:
    """A number on a tape. Where Python needs a real one, a guard pins it to its value."""

    __slots__ = ("name", "tape", "value")

    def __init__(self, tape: _Tape, value: Any, name: str) -> None:
        self.tape, self.value, self.name = tape, value, name

    __add__, __radd__ = _both_ways("+", operator.add)
    __sub__, __rsub__ = _both_ways("-", operator.sub)
    __mul__, __rmul__ = _both_ways("*", operator.mul)
    __mod__, __rmod__ = _both_ways("%", operator.mod)
    __lshift__, __rlshift__ = _both_ways("<<", operator.lshift)
    __truediv__, __rtruediv__ = _both_ways("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways("//", operator.floordiv)
    __eq__, __ne__ = _operator("==", operator.eq), _operator("!=", operator.ne)
    __lt__, __le__ = _operator("<", operator.lt), _operator("<=", operator.le)
    __gt__, __ge__ = _operator(">", operator.gt), _operator(">=", operator.ge)

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * exponent) if exponent >= 0 else int(self) ** exponent

    def __neg__(self) -> "Symbol":
        return 0 - self

    def __abs__(self) -> "Symbol":
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def bit_length(self) -> "Symbol":
        return Symbol(
            self.tape, self.value.bit_length(), self.tape.assign(f"{self.name}.bit_length()")
        )

    def __index__(self) -> int:
        self.tape.guard(f"{self.name} == {self.tape.text(self.value)}", True)
        return self.value

    def __float__(self) -> float:
        return float(self.__index__())

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return repr(self.__index__())

    def __reduce__(self) -> Any:
        raise TypeError("a symbol has left its tape")


def trace(
    function: Callable[[list[Any]], Any],
    numbers: Sequence[int],
    varying: Collection[int],
    max_steps: int = _MAX_STEPS,
    is_coarse: bool = False,
) -> Filler | None:
    """Trace `function(numbers)`, with symbols at the positions in `varying`. None if too long.

    A coarse tape heeds `one_step`. It fits more sizes, and takes longer to run.
    """
    tape = _Tape(max_steps)
    symbols = [Symbol(tape, number, f"n{index}") for index, number in enumerate(numbers)]
    given = [symbol if i in varying else int(symbol) for i, symbol in enumerate(symbols)]

    def write() -> Filler:
        _coarse_tapes.update([tape] * is_coarse)
        return tape.function(len(numbers), tape.rebuild(function(given)))

    try:
        return finishing(write, lambda: _coarse_tapes.discard(tape))
    except _TapeFullError:
        return None
