"""Tells of each draw of random numbers that one thread makes from torch, and can redirect it.

A generator's state cannot say who drew, since all threads share it. So the operators that do the
drawing get kernels beneath autograd, as those of the operators' table do. Others, such as `dropout`
and `randn`, call them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor

from autolayout.support.interrupts import finishing
from autolayout.support.observing import observed
from autolayout.torch_api.dispatcher import (
    ONE_THREAD,
    Kernel,
    keys_below,
    redispatcher,
    register_kernels,
    set_thread_key,
    thread_key,
)
from autolayout.torch_api.schemas import overload, parameters_of

T = TypeVar("T")
# Given the enclosing handler, if any, the device and the generator, it returns the one to use.
Handler = Callable[[Any, torch.device, Generator | None], Generator | None]

OPERATORS = (
    *("bernoulli_.float", "bernoulli_.Tensor", "bernoulli.out", "uniform_", "normal_"),
    *("random_", "random_.from", "random_.to", "randperm.generator_out"),
    *("cauchy_", "log_normal_", "exponential_", "geometric_", "multinomial", "multinomial.out"),
    *("poisson", "binomial", "_standard_gamma", "_sample_dirichlet"),
    *("rrelu_with_noise", "rrelu_with_noise_", "rrelu_with_noise.out"),
    *("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor"),
    *("normal.Tensor_float_out", "normal.float_Tensor_out", "normal.Tensor_Tensor_out"),
)

_handlers: dict[int, Callable[..., Generator | None]] = {}  # By thread.
_installed: dict[None, object] = {}


def handling(handler: Handler, work: Callable[[], T]) -> T:
    """Do `work`, with `handler` asked before each draw of this thread."""
    if not _installed:
        _install()
    key = thread_key()

    def start() -> T:
        set_thread_key(True, False)
        return observed(_handlers, handler, work)

    return finishing(start, lambda: set_thread_key(*key))


def _install() -> None:
    mine: list[object] = []
    if _installed.setdefault(None, mine) is mine:
        kernels = [(name, _kernel(name)) for name in OPERATORS]
        mine.append(register_kernels(ONE_THREAD, [*kernels, ("native_dropout", _dropout())]))


def _kernel(name: str) -> Kernel:
    redispatch, names = redispatcher(name), _names(name)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        below, is_dense = keys_below(keys, ONE_THREAD)
        handler = _handlers.get(threading.get_ident())
        given = dict(zip(names, args, strict=False)) | kwargs
        if handler and is_dense and given.get("training", "training" not in names):
            device = next(x.device for x in given.values() if isinstance(x, Tensor))
            kwargs = kwargs | {"generator": handler(device, given.get("generator"))}
            args = args[: names.index("generator")]
        return redispatch(below, *args, **kwargs)

    return kernel


def _dropout() -> Kernel:
    """An accelerator's fused dropout takes no generator. For another one, it is written out."""
    redispatch = redispatcher("native_dropout")

    def kernel(keys: Any, x: Tensor, p: float, train: bool | None) -> Any:
        below, is_dense = keys_below(keys, ONE_THREAD)
        handler = _handlers.get(threading.get_ident())
        is_fused = is_dense and not x.is_cpu and train is not False
        if handler and is_fused and p < 1 and (generator := handler(x.device, None)) is not None:
            mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
            return x * mask * (1 / (1 - p)), mask
        return redispatch(below, x, p, train)

    return kernel


def is_fused(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is a call of an accelerator's attention or RNN with dropout.

    Those kernels draw for themselves, unseen by any handler.
    """
    is_elsewhere = bool(args) and isinstance(args[0], Tensor) and not args[0].is_cpu
    if not is_elsewhere or torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    given = dict(zip(_names(operator.__name__), args, strict=False)) | kwargs
    return bool(given.get("dropout_p") or (given.get("dropout") and given.get("train")))


@functools.cache
def _names(operator: str) -> list[str]:
    return [x.name for x in parameters_of(overload(operator))]
