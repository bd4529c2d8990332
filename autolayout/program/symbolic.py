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
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

_MAX_STEPS = 4000  # Running a longer tape would gain little over the traced function.
_VARIABLE = re.compile(r"\bv\d+\b")


class _TapeFullError(Exception):
    pass


class _Tape:
    """Python source in the making. It holds integers and names of its own, and no other text."""

    def __init__(self) -> None:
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
        if len(self.steps) > _MAX_STEPS:
            raise _TapeFullError
        return self.steps.setdefault(expression, f"v{len(self.steps)}") or ""

    def guard(self, condition: str, outcome: bool) -> bool:
        self.steps[f"not {condition}" if outcome else condition] = None
        return outcome

    def rebuild(self, value: Any) -> str:
        """The source of a tree of tuples, lists, dicts and dataclasses with symbols in it."""
        kind, items = type(value), _items(value)
        parts = [self.rebuild(item) for item in items]
        if all(part[0] in "c(" for part in parts):
            return self.text(value)
        if kind is dict:
            parts = [f"{self.text(key)}: {part}" for key, part in zip(value, parts, strict=True)]
        joined = ", ".join(parts)
        if isinstance(value, tuple) and kind is not tuple:  # Faster than a named tuple's own way.
            return self.assign(f"tuple.__new__({self.text(kind)}, ({joined},))")
        forms: dict[Any, str] = {tuple: f"({joined},)", list: f"[{joined}]", dict: f"{{{joined}}}"}
        return self.assign(forms.get(kind) or f"{self.text(kind)}({joined})")

    def function(self, count: int, result: str) -> Callable[..., Any]:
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
        return self.constants.pop("fill")


def _items(value: Any) -> Iterable[Any]:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, tuple | list) else ()


def _operator(sign: str, compute: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    neutral = {"+": 0, "*": 1}.get(sign)

    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        tape, pair = self.tape, (other, self) if reflected else (self, other)
        value = compute(*[x.value if isinstance(x, Symbol) else x for x in pair])
        expression = f" {sign} ".join(map(tape.text, pair))
        if isinstance(value, bool):
            return tape.guard(expression, value)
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


def trace(
    function: Callable[[list[Any]], Any], numbers: Sequence[int], varying: Collection[int]
) -> Callable[..., Any] | None:
    """Trace `function(numbers)`, with symbols at the positions in `varying`. None if too long."""
    tape = _Tape()
    symbols = [Symbol(tape, number, f"n{index}") for index, number in enumerate(numbers)]
    given = [symbol if i in varying else int(symbol) for i, symbol in enumerate(symbols)]
    try:
        return tape.function(len(numbers), tape.rebuild(function(given)))
    except _TapeFullError:
        return None
