"""The tensors of an operator's trials, and whether a candidate gives the plain call's results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.tuning.check import mismatch
from autolayout.engine.tuning.noise import noise_like
from autolayout.operators.site import Site
from autolayout.support.strides import Order, memory_order, span

Outcome = list[Tensor | None]  # The results, and then the arguments that were written to.


class Inputs:
    """Noise where real values might hide a fault, and scratch copies of what is written to."""

    def __init__(self, site: Site, tensors: Sequence[Tensor]) -> None:
        operator, names = site.operator, list(site.tensors)
        self._site = site
        self._written = [at for at, name in enumerate(names) if name in operator.written]
        self._originals = [
            _noise(x, at) if name in operator.noisy and name not in site.steady else x
            for at, (name, x) in enumerate(zip(names, tensors, strict=True))
        ]
        self.tensors = self._fresh()

    @staticmethod
    def nbytes(site: Site) -> int:
        names = {*site.operator.noisy} - site.steady, site.operator.written, site.operator.written
        chosen = [x for each in names for name, x in site.tensors.items() if name in each]
        return sum(span(x) * x.itemsize for x in chosen)

    def outcome(self, run: Callable[..., Any]) -> Outcome:
        tensors = self._fresh()
        return [*as_list(run(*tensors)), *(tensors[at] for at in self._written)]

    def fault(self, run: Callable[..., Any], expected: Outcome) -> str | None:
        terms = self._site.operator.terms(self._site)
        for got, want in zip(self.outcome(run), expected, strict=True):
            if got is None or want is None:
                if got is not want:
                    return "it differs in which results exist"
            elif got.stride() != want.stride():
                return f"its strides are {got.stride()}, not {want.stride()}"
            elif not torch.equal(got, want) and (fault := mismatch(got, want, terms)):
                return fault
        return None

    def _fresh(self) -> list[Tensor]:
        return [_copy(x) if at in self._written else x for at, x in enumerate(self._originals)]


def _noise(like: Tensor, seed: int) -> Tensor:
    return noise_like(like, seed).conj() if like.is_conj() else noise_like(like, seed)


def _copy(x: Tensor) -> Tensor:
    return x.as_strided((span(x),), (1,)).clone().as_strided(x.shape, x.stride())


def as_list(result: Any) -> Outcome:
    return [result] if isinstance(result, Tensor) else list(result)


def orders_of(result: Any) -> tuple[Order | None, ...]:
    return tuple(None if x is None else memory_order(x) for x in as_list(result))
