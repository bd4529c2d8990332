"""Steps of a contraction as nests: a product and sum of any number of inputs, and copies."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from autolayout.errors import UnfitPlanError
from autolayout.layers.fused import arithmetic
from autolayout.layers.fused.arithmetic import Complex, Real
from autolayout.layers.fused.nest import Address, Index, Nest, Terms, addresses_of
from autolayout.layers.steps import gemm
from autolayout.layers.steps.builder import Step, StepBuilder, View
from autolayout.layers.steps.pairs import following
from autolayout.layers.steps.variant import Variant
from autolayout.support.dtypes import HALF_DTYPES, widened
from autolayout.targets.cuda import nests

PRODUCT_SUM, TRANSPOSING = "product_sum", "transposing"
DTYPES = *HALF_DTYPES, torch.float32, torch.float64, torch.complex64, torch.complex128

_MOST_INPUTS = 8


def product_of(
    builder: StepBuilder, inputs: Sequence[View], out: View, groups: Sequence[Sequence[str]]
) -> tuple[Nest, list[int], list[list[int]]]:
    """The nest, the usual sizes of its loops, and the loops of each group of labels.

    The last group is summed.
    """
    merged = [builder.dims(labels, [*inputs, out]) for labels in groups]
    dims = [dim for each in merged for dim in each]
    loops = [[dims.index(dim) for dim in each] for each in merged]
    index = [Index(0, tuple([int(x is dim) for x in dims])) for dim in dims]
    sizes, dtype, terms = tuple([dim.size for dim in dims]), widened(builder.dtype), Terms()

    def addresses(view: View, at: int) -> list[Address]:
        window = view.window(sizes, tuple([dim.strides[at] for dim in dims]))
        return addresses_of(window, index, len(dims))

    loaded = [
        [Real.of(terms, "load", source=x) for x in addresses(view, at)]
        for at, view in enumerate(inputs)
    ]
    factors = [Complex(*parts) if parts[1:] else parts[0] for parts in loaded]
    product = functools.reduce(lambda *x: arithmetic.apply("mul", x, dtype, terms), factors)
    parts = arithmetic.parts_of(arithmetic.converted(product, out.dtype, terms))
    results = tuple(zip([x.at for x in parts], addresses(out, len(inputs)), strict=True))
    nest = Nest(dtype.to_real(), sizes, tuple(terms.listed), results, len(merged[-1]))
    return nest, [builder.usual_count(dim.labels) for dim in dims], loops


def _into(builder: StepBuilder, inputs: Sequence[View], out: View) -> View:
    summed = [label for label in following(builder, inputs) if label not in out.strides]
    nest, usual, _ = product_of(builder, inputs, out, [out.order(out.strides), summed])
    nests.launch(builder.program, nest, usual)
    return out


def product_variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    if builder.dtype in DTYPES and len(step.inputs) <= _MOST_INPUTS:
        yield Variant(PRODUCT_SUM)


def emit_product(builder: StepBuilder, step: Step, variant: Variant) -> View:
    if not any(product_variants(builder, step)):
        raise UnfitPlanError("there is no such kernel")
    order = [label for label in following(builder, step.inputs) if label in step.output]
    return _into(builder, step.inputs, step.target or builder.new(order))


def transposing_variants(builder: StepBuilder, step: Step) -> Iterator[Variant]:
    for variant in gemm.variants(builder, step) if builder.dtype in DTYPES else ():
        if variant.pack or (variant.buffered and step.target is not None):
            yield replace(variant, lowering=TRANSPOSING)


def emit_transposing(builder: StepBuilder, step: Step, variant: Variant) -> View:
    """The library's matrix product, between copies of ours."""
    if builder.dtype not in DTYPES:
        raise UnfitPlanError("there is no such kernel")

    def copy(source: View, target: View) -> View:
        builder.copied_bytes += builder.count(target.strides) * target.dtype.itemsize
        return _into(builder, [source], target)

    made = gemm.emit(builder, step, variant, copy)
    return made if step.target is None or made is step.target else copy(made, step.target)
