"""Dispatched functions that pickle wherever the plain ones do.

Pickle stores a Python function as its name. That leads to a wrapper only if the wrapper has taken
the function's place, as under a decorator. Every other wrapper needs an object to stand for it.
"""

import copy
import functools
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from autolayout.engine.spec.identity import FunctionLike
from autolayout.functions.options import Function, Options
from autolayout.torch_api.dynamo import TRACED_INSTEAD
from autolayout.torch_api.profiling import logger

Redispatch = Callable[[Any, Options], Any]


class Portable(FunctionLike):
    """Is a wrapper to everything but `type` and pickle, and shares its attributes."""

    __slots__ = ("_given", "_options", "_redispatch", "_wrapper")

    def __init__(self, wrapper: Any, given: Any, options: Options, redispatch: Redispatch) -> None:
        self._wrapper = wrapper
        self._given = given
        self._options = options
        self._redispatch = redispatch
        self.__dict__ = vars(wrapper)
        for name in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
            setattr(self, name, getattr(wrapper, name))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return repr(self._wrapper)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if _found_by_name(self):
            return self.__qualname__
        return self._redispatch, (self._given, picklable(self._options))

    def __copy__(self) -> "Portable":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        given = copy.deepcopy(self._given, memo)
        if given is self._given:
            return self
        return memo.get(id(self)) or self._redispatch(given, self._options)


def portable(wrapper: Function, given: Any, options: Options, redispatch: Redispatch) -> Any:
    """`wrapper`, in a form that pickles if `given` does, as `redispatch(given, options)`."""
    if type(given) is FunctionType and not _found_by_name(given):
        return wrapper  # It is being decorated, or else `given` does not pickle either.
    # With a class of its own, a call goes straight to the wrapper, also in Dynamo's eyes.
    entries = dict.fromkeys(("__call__", TRACED_INSTEAD), staticmethod(wrapper))
    kind = type("function", (Portable,), {**entries, "__slots__": ()})
    return kind(wrapper, given, options, redispatch)


def _found_by_name(function: Any) -> bool:
    module = sys.modules.get(function.__module__)
    path = function.__qualname__.split(".")
    return functools.reduce(lambda at, name: getattr(at, name, None), path, module) is function


def picklable(options: Options) -> Options:
    """The options without callables that do not pickle, such as lambdas. That only costs speed."""
    strategies = options.strategies
    if strategies is not None:
        strategies = tuple(filter(_pickles, strategies)) or ("native",)
    kept = replace(options, strategies=strategies)
    if not _pickles(options.key):
        # Without its key, one plan would serve paths that it was not checked on.
        strategies = options.strategies if options.contiguous_only else ("native",)
        kept = replace(options, key=None, strategies=strategies)
    if kept != options:
        logger.info("a key or an implementation does not pickle; the copy has %s", kept.strategies)
    return kept


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
