"""A product of two tensors through the lowerings of `einsum`. The recipe holds an einsum plan."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.arguments import Options
from autolayout.contraction.call import EinsumCall
from autolayout.contraction.plan_kernels import kernels_of
from autolayout.contraction.planning.equation import parse
from autolayout.contraction.prepare import describe_call
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import Choice
from autolayout.errors import UnsuitedError
from autolayout.operators.recipe import Recipe
from autolayout.operators.rules.layouts import restorer
from autolayout.operators.site import Made, Site, Strategy
from autolayout.support.lazy import lazy

# Given the product and the call's tensors, it completes the result in place.
Epilogue = Callable[[Tensor, Sequence[Tensor]], Tensor]


def contraction(
    names: tuple[str, str],
    equation_of: Callable[[Site], str | None],
    epilogue_of: Callable[[Site], Epilogue | None] = lambda site: None,
) -> Strategy:
    """`equation_of` gives None for a call that this does not suit."""

    def describe(site: Site, operands: Sequence[Tensor]) -> EinsumCall:
        equation = parse(equation_of(site) or "", tuple(x.dim() for x in operands))
        # With a dtype, the search is the light one of a step among many.
        options = Options("contiguous", dtype=operands[0].dtype)
        with torch.no_grad():
            return describe_call(equation, operands, options, None)

    def propose(site: Site) -> list[Recipe]:
        return [Recipe()] if site.target.is_host and equation_of(site) else []

    def search(site: Site, tensors: Sequence[Tensor], effort: str) -> Iterator[Recipe]:
        call = describe(site, [tensors[site.position(name)] for name in names])
        decision = call.tune(effort, [], Nearby(call.spec, [], lambda spec: None))
        for choice in filter(None, (decision.choice, decision.fallback)):
            if choice.strategy != "native":
                yield Recipe(compiled=call.compiles(choice), contraction=choice)

    def bind(site: Site, recipe: Recipe) -> Made:
        if not propose(site) or recipe.contraction is None:
            raise UnsuitedError
        call = describe(site, [site[name] for name in names])
        if call.compiles(recipe.contraction) != recipe.compiled:
            raise UnsuitedError
        product = _Product(call, recipe.contraction)
        left, right = map(site.position, names)
        finish, restore = epilogue_of(site), restorer(site, recipe.results, False)

        def run(*tensors: Tensor) -> Any:
            result = product.run((tensors[left], tensors[right]))
            return restore(result if finish is None else finish(result, tensors))

        kernels = kernels_of(call.spec, recipe.contraction, is_foreign=False)
        return Made(run, product.bound.runner.peak_bytes, 0, kernels)

    return Strategy("einsum", propose, bind, search)


class _Product:
    def __init__(self, call: EinsumCall, choice: Choice) -> None:
        call.may_compile = True  # The operator's plan has a fall-back of its own.
        self.bound = call.bind(choice)  # On meta tensors, this loads no kernel.

    @lazy
    def run(self) -> Callable[..., Tensor]:
        self.bound.runner.prepare()
        return self.bound.entry()
