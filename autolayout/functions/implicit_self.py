"""A method's `key` and own implementations, which may be written with `self` or without."""

import functools
import inspect
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from autolayout.functions.options import Function

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMES_OF_SELF = frozenset({"self", "cls", "module", "model", "mod", "m", "_", "_self"})


def accepting_self(function: Function, method: Function) -> Function:
    """`function`, to be called with the arguments of `method`, the first of which is `self`."""
    own = signature_of(function.forward if isinstance(function, nn.Module) else function)
    of_method = positional(signature_of(method))[1:]

    @functools.lru_cache(maxsize=64)
    def takes_self(count: int, /, *keywords: str) -> bool:
        return own is not None and _takes_self(own, of_method, count, keywords)

    return functools.partial(_call, function, takes_self)


def _call(function: Function, takes_self: Function, /, *args: Any, **kwargs: Any) -> Any:
    # The `self` of a method of `Tensor` is an argument like any other.
    whole = not args or isinstance(args[0], Tensor) or takes_self(len(args), *kwargs)
    return function(*(args if whole else args[1:]), **kwargs)


def _takes_self(
    signature: inspect.Signature, of_method: list[Parameter], count: int, keywords: tuple[str, ...]
) -> bool:
    with_self, without = (_binds(signature, n, keywords) for n in (count, count - 1))
    own = positional(signature)
    if with_self != without or not own:
        return with_self
    names = [parameter.name for parameter in of_method]
    if own[0].name in names:
        return False
    if own[0].name in _NAMES_OF_SELF or (len(own) > 1 and [own[1].name] == names[:1]):
        return True
    if any(p.kind is Parameter.VAR_POSITIONAL for p in signature.parameters.values()):
        return True
    return _required(own) > max(_required(of_method), 1)


def signature_of(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # Most builtins have none.
        return None


def positional(signature: inspect.Signature | None) -> list[Parameter]:
    return [p for p in signature.parameters.values() if p.kind in _POSITIONAL] if signature else []


def _required(parameters: list[Parameter]) -> int:
    return sum(parameter.default is Parameter.empty for parameter in parameters)


def _binds(signature: inspect.Signature, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
