"""Floats that a trace leaves open, so that one capture serves each step size or length scale.

Dynamo's own symbolic floats follow the algebra of real numbers, and can go stale unguarded. Ours
are inputs of the graph, whose nodes repeat Python's arithmetic on them. Where the code needs more
than that, the trace guards:

    if 2 * dt < 1: ...        the outcome, by `2 * dt < 1`
    torch.arange(0, 1, dt)    the float itself, which is then *pinned*

Whatever else asks for the value meets a symbol without one, and breaks the graph.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

from autolayout.support.interrupts import own, suppress
from autolayout.torch_api.dynamo import OPEN_FLOAT, example_of, number_text, traced_value
from autolayout.torch_api.tracing.hooks import Place, before

with suppress(Exception):  # Without one of these, the feature `CAPTURES` is off.
    from torch._dynamo import output_graph, symbolic_convert
    from torch._dynamo import variables as kinds
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
    from torch._dynamo.source import is_constant_source
    from torch._dynamo.variables import builder

_NAMES = "add sub mul truediv floordiv mod pow"
_OPERATORS = f"{_NAMES} neg pos lt le gt ge eq ne truth not_"
_MATH = """sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh
    hypot pow fabs erf floor ceil isfinite isnan isinf"""
# Each function of numbers that a graph may repeat.
_PURE: dict[Any, Any] = {
    **{getattr(operator, f"i{x}"): getattr(operator, x) for x in _NAMES.split()},
    **{x: x for x in (abs, min, max, float, int, bool, round, pow)},
    **{getattr(operator, x): getattr(operator, x) for x in _OPERATORS.split()},
    **{getattr(math, x): getattr(math, x) for x in _MATH.split()},
}
# The forms of their results do not depend on a number's value.
_TAKERS = re.compile(
    r"_*[ir]?(add|sub|mul|div|truediv|mod|remainder|lt|le|gt|ge|eq|ne|where|masked_fill|setitem"
    r"|clamp|clip|clamp_min|clamp_max|fill|full|full_like|scalar_tensor|addcmul|addcdiv|lerp)_*"
)
_MAX_TEXT = 1000


class _Float(NamedTuple):
    value: float
    text: str  # In Python, of a frame's variables.
    sources: tuple[Any, ...]
    sizes: tuple[Any, ...] = ()  # The variables of open sizes, whose present values `text` has.


def open_floats(is_open: Callable[[str, float], bool]) -> Iterator[Place]:
    """`is_open` is given the name of each float that the trace reads, and its value."""

    closures: list[Any] = []  # Those of which Dynamo is trying to make real functions.

    class Variable(kinds.SymNodeVariable):
        def is_python_constant(self) -> bool:
            return False

        def as_python_constant(self) -> Any:
            if closures:  # Dynamo then follows the function's code, as it does for a tensor.
                raise NotImplementedError
            return _pinned(self.proxy.node.meta[OPEN_FLOAT])

        def evaluate_expr(self, output_graph: Any = None) -> Any:
            return self.as_python_constant()

    def variable(tracer: Any, proxy: Any, known: _Float, **options: Any) -> Any:
        proxy.node.meta.update({"example_value": known.value, OPEN_FLOAT: known})
        shapes = tracer.output.shape_env
        with shapes.ignore_fresh_unbacked_symbols():
            return Variable(proxy, shapes.create_unbacked_symfloat(), **options)

    def wrap(building: Any, value: float) -> Any:
        tracer, source = building.tx, building.source
        if (known := tracer.output.unspec_variable_map.get(source.name)) is not None:
            return known
        if is_constant_source(source) or not is_open(source.name, value):
            building.install_guards(GuardBuilder.CONSTANT_MATCH)
            return kinds.ConstantVariable.create(value, source=source)
        building.install_guards(GuardBuilder.TYPE_MATCH)
        name = re.sub(r"[\W_]+", "_", source.name)
        proxy = tracer.output.root_tracer.create_graph_input(name, float, value, source=source)
        proxy.node.meta["grapharg"] = builder.GraphArg(source, value, False, None, False)
        made = variable(tracer, proxy, _Float(value, source.name, (source,)), source=source)
        return tracer.output.unspec_variable_map.setdefault(source.name, made)

    def computing(kind: Any, function_of: Callable[[Any], Any]) -> Place:
        usual = kind.call_function

        def call(callee: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
            function = _PURE.get(function_of(callee))
            given = [x.realize() for x in args] if function and not kwargs else []
            parts: list[Any] = list(map(_part, given)) if Variable in map(type, given) else [None]
            if None in parts:
                return usual(callee, tracer, args, kwargs)
            known = _result(function, parts)
            if known is not None and type(known.value) is float:
                if _may_give_no_float(function, parts) and not known.sizes:
                    _require(known, f"type({known.text}) is float")
                proxies = tuple([x.as_proxy() for x in given])
                proxy = create(tracer.output.current_tracer, "call_function", function, proxies, {})
                return variable(tracer, proxy, known)
            if known is not None:
                _require(known, f"repr({known.text}) == '{known.value}'")
                return kinds.ConstantVariable.create(known.value)
            return usual(callee, tracer, [_constant(_pinned(x)) for x in parts], kwargs)

        return kind, "call_function", call

    def format_value(tracer: Any, *_: Any) -> None:
        """Dynamo would look the text up by the float's source, and find the float."""
        if type(top := tracer.stack[-1].realize()) is Variable:
            tracer.stack[-1] = _constant(top.as_python_constant())

    made_real = kinds.NestedUserFunctionVariable.get_function

    def get_function(closure: Any, *args: Any, **kwargs: Any) -> Any:
        closures.append(closure)
        try:
            return made_real(closure, *args, **kwargs)
        finally:
            closures.pop()

    create = output_graph.SubgraphTracer.create_proxy

    def create_proxy(
        graph: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
    ) -> Any:
        if not _takes_floats(graph, target, (args, kwargs)):
            args, kwargs = map_aggregate((args, kwargs), _closed)
        return create(graph, kind, target, args, kwargs, *rest, **more)

    yield builder.VariableBuilder, "wrap_symfloat", wrap
    yield before(symbolic_convert.InstructionTranslatorBase, "_format_value", format_value)
    yield computing(kinds.BuiltinVariable, lambda callee: callee.fn)
    yield computing(kinds.TorchInGraphFunctionVariable, lambda callee: callee.value)
    yield kinds.NestedUserFunctionVariable, "get_function", get_function
    yield output_graph.SubgraphTracer, "create_proxy", create_proxy


def _constant(value: Any) -> Any:
    return kinds.ConstantVariable.create(value)


def _part(variable: Any) -> _Float | None:
    """What is known of a number. None for anything else."""
    if isinstance(variable, kinds.SymNodeVariable):
        value = traced_value(variable.sym_num)
        size = _Float(value, number_text(value), (), (variable,))
        return variable.proxy.node.meta.get(OPEN_FLOAT, size)
    is_number = isinstance(variable, kinds.ConstantVariable)
    if is_number and type(variable.value) in (int, float, bool, complex):
        return _Float(variable.value, number_text(variable.value), ())
    return None


def _result(function: Any, parts: list[Any]) -> _Float | None:
    """None if its arguments must be pinned, as for an error or a complex number."""
    try:
        value = function(*[x.value for x in parts])
    except own(ArithmeticError, ValueError, TypeError):
        return None
    text = number_text(function, *[x.text for x in parts])
    if type(value) not in (float, int, bool) or len(text) > _MAX_TEXT:
        return None
    sources = tuple(dict.fromkeys(x for part in parts for x in part.sources))
    return _Float(value, text, sources, tuple([x for part in parts for x in part.sizes]))


def _pinned(known: _Float) -> Any:
    for size in known.sizes:
        size.evaluate_expr()
    for source in known.sources:
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
    return known.value


def _may_give_no_float(function: Any, parts: list[Any]) -> bool:
    """It may raise, or give an integer or a complex number, for other values."""
    if function in (min, max):
        return any(type(x.value) is not float for x in parts)
    if function in (operator.truediv, operator.floordiv, operator.mod):
        return bool(parts[1].sources)
    return function in (pow, operator.pow, round) or function.__module__ == "math"


def _require(known: _Float, condition: str) -> None:
    """Guard a condition on its text."""

    def create(guards: Any, guard: Any) -> None:
        names = {**_get_closure_vars(), "math": math}
        guards.add_python_lambda_leaf_guard_to_root([condition], [condition], names)

    _pinned(known._replace(sources=()))  # Its sizes.
    install_guard(known.sources[0].make_guard(create))


def _closed(argument: Any) -> Any:
    known = argument.node.meta.get(OPEN_FLOAT) if isinstance(argument, fx.Proxy) else None
    return argument if known is None else _pinned(known)


def _takes_floats(graph: Any, target: Any, arguments: Any) -> bool:
    """A fake tensor that is made of constants holds its value, and later code may read that."""
    name = target if type(target) is str else getattr(target, "__name__", "")
    if graph.parent is not None or not _TAKERS.fullmatch(name):
        return False
    given: list[Any] = []
    map_aggregate(arguments, given.append)
    examples = [example_of(x.node) for x in given if isinstance(x, fx.Proxy)]
    tensors: list[Any] = [x for x in examples if isinstance(x, torch.Tensor)]
    is_factory = name in ("full", "scalar_tensor")
    return is_factory or (bool(tensors) and any(x.constant is None for x in tensors))
