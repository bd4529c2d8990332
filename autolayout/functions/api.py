"""`dispatch`, and `explain` for what it returns."""

import functools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, TypeVar, overload

import torch
from torch import nn

from autolayout.engine.plan import NATIVE, Decision, Source
from autolayout.engine.report import Report
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.spec.context import this_machine
from autolayout.errors import one_of
from autolayout.functions.modules import BoundForward, dispatch_module, origin_of, with_forward
from autolayout.functions.options import Options
from autolayout.functions.portable import portable
from autolayout.functions.strategies import STRATEGIES
from autolayout.functions.wrapper import dispatched_behind, wrap
from autolayout.settings import LAYOUTS, strategy_list
from autolayout.torch_api.features import FUNCTIONS
from autolayout.torch_api.modules import module_parts
from autolayout.units import parse_limit

F = TypeVar("F", bound=Callable[..., Any])
Strategies = Iterable[str | Callable[..., Any]] | None


@overload
def dispatch(
    fn: F,
    /,
    *,
    strategies: Strategies = None,
    key: Callable[..., Any] | None = None,
    layout: str = "same",
    memory_limit: int | float | str | None = None,
) -> F: ...


@overload
def dispatch(
    fn: None = None,
    /,
    *,
    strategies: Strategies = None,
    key: Callable[..., Any] | None = None,
    layout: str = "same",
    memory_limit: int | float | str | None = None,
) -> Callable[[F], F]: ...


def dispatch(
    fn: Any = None,
    /,
    *,
    strategies: Strategies = None,
    key: Callable[..., Any] | None = None,
    layout: str = "same",
    memory_limit: int | float | str | None = None,
) -> Any:
    """Make a function, method, builtin or module run the fastest way for its tensors' layouts.

    The first call of each spec times the candidates and checks them against the plain call.
    Later calls, and later runs, use the winner. Use it bare, or as a decorator with options.

    Args:
        fn: What to dispatch. For a module, the result is a module with the same parameters.
        strategies: Limits the field to some of `"native"`, `"contiguous"`, `"channels_last"`,
            `"reordered"`, `"operators"`, `"graph"` and `"compiled"`. A callable is another
            implementation of `fn`.
        key: A callable over the call's arguments. What it returns joins the spec.
        layout: The strides of the result: `"same"` as the plain call's, `"contiguous"`, or `"any"`.
        memory_limit: Bounds the working memory: bytes, `"2GiB"`, `"80%"` or `"none"`.

    >>> import autolayout, torch
    >>> @autolayout.dispatch
    ... def gather(table, rows):
    ...     return table.index_select(0, rows)
    >>> gather(torch.eye(3).T, torch.tensor([2]))
    tensor([[0., 0., 1.]])
    """
    if key is not None and not callable(key):
        raise TypeError(f"key must be a callable over the call's arguments, not {key!r}")
    options = Options(
        None if strategies is None else strategy_list(strategies, STRATEGIES, callables=True),
        key,
        one_of("layout", layout, LAYOUTS),
        None if memory_limit is None else parse_limit(memory_limit),
    )
    return functools.partial(_dispatch, options=options) if fn is None else _dispatch(fn, options)


def _dispatch(fn: Any, options: Options) -> Any:
    plain = options == Options()
    if isinstance(fn, nn.Module):
        done = origin_of(fn) or dispatched_behind(type(fn).__dict__.get("forward"))
        return fn if plain and done else dispatch_module(fn, options)
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(_dispatch(fn.__func__, options))
    if isinstance(fn, type) or not callable(fn):
        what = f"the class {fn.__name__}" if isinstance(fn, type) else repr(fn)
        raise TypeError(
            f"dispatch takes a function, method, builtin or module instance, not {what}; "
            "its options are keywords"
        )
    inner = dispatched_behind(fn.__func__ if isinstance(fn, MethodType) else fn)
    if inner is None:
        return portable(wrap(fn, options), fn, options, _dispatch)
    if plain or options == inner.callee.options:
        return fn
    wrapper = wrap(inner.callee.function, options, inner.callee.name)
    if isinstance(fn, MethodType):
        return MethodType(wrapper, fn.__self__)
    return portable(wrapper, fn, options, _dispatch)


def explain_call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    """Make a call of a dispatched callable, and return its report."""
    function, given = target.forward if isinstance(target, nn.Module) else target, args
    if isinstance(function, BoundForward):
        function = MethodType(function.wrapper, function.module)
    if isinstance(function, MethodType):
        args = (function.__self__, *args)
        function = function.__func__
    dispatched = dispatched_behind(function)
    if dispatched is None:
        raise TypeError(
            f"explain takes an equation or a dispatched callable, and {target!r:.80} is neither; "
            "pass autolayout.dispatch(...) of it"
        )
    if reason := FUNCTIONS.obstacle():
        target(*given, **kwargs)
        name = dispatched.callee.name
        spec = ArgumentSpec("dispatch", name, (), this_machine(torch.device("cpu")), name)
        return Report.of(spec, Source.UNTUNED, Decision(NATIVE, reason))
    if not isinstance(target, nn.Module) or not module_parts(target)[3]:
        return dispatched.explain(args, kwargs)[0]
    # The module's own hooks belong to the call, and may change its arguments.
    reports = []

    def forward(*rest: Any, **keywords: Any) -> Any:
        report, result = dispatched.explain((target, *rest), keywords)
        reports.append(report)
        return result

    with_forward(target, forward)(*args[1:], **kwargs)
    return reports[-1]
