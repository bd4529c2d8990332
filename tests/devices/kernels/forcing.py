"""Runs a contraction on a device, with one lowering forced wherever it suits."""

import os
from dataclasses import replace

import torch

from autolayout.contraction.lowerings import LOWERINGS
from autolayout.contraction.lowerings.lower import cheapest, lower, try_variant
from autolayout.contraction.planning.recipe import Recipe
from tests.contraction.random_calls import binder_of

CASES = int(os.environ.get("KERNEL_CASES", 1))  # Of each kind. A GPU must compile each.
JOINED = "joined"


def moved(tensor, device):
    """On the device, with the same strides and offset."""
    tensor = tensor.resolve_conj() if device.type == "sim" else tensor  # It has no such views.
    flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device)
    there = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return there.conj() if tensor.is_conj() else there


def recipe_of(binder, name, pick=lambda variants: variants[0], split=None):
    def choose(index, builder, step):
        offered = [] if name == JOINED else LOWERINGS[name].variants(builder, step)
        variants = [x for x in offered if try_variant(builder, step, x)]
        return pick(variants) if variants else cheapest(index, builder, step)

    path = binder.torch_path
    steps = lower(binder.problem.cut(split or {}), path, False, choose).steps
    return replace(Recipe(path, steps, split=split or {}), joined=name == JOINED)


def runner_of(name, equation, tensors, pick=lambda variants: variants[0], split=None, **options):
    binder = binder_of(equation, tensors, **options)
    return binder.fitted(recipe_of(binder, name, pick, split), None)[1]


def forced(name, equation, *tensors, **options):
    runner = runner_of(name, equation, tensors, **options)
    assert runner.kernels()
    return runner(tensors)


def stages_of(runner):
    return [len(kernel.functions) for kernel in runner.kernels()]
