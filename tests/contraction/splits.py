"""Random splits, and memory as torch's profiler sees it."""

import itertools
from dataclasses import replace

import torch

from autolayout.contraction.lowerings.lower import default_recipe
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import chunk_count
from tests.contraction.random_calls import binder_of


def in_chunks(equation, tensors, split, out=None, **options):
    """The result in chunks of torch's einsum. `split` has the labels as they are typed."""
    binder = binder_of(equation, tensors, **options)
    own = {binder.problem.equation.as_typed(label): label for label in binder.problem.sizes}
    runner = binder.chunked(Recipe(), {own[label]: size for label, size in split.items()})
    runner.prepare()
    return runner(tensors, out)


def in_random_chunks(rng, equation, tensors, most=40, **options):
    """The result in at most `most` chunks, each made by our steps or by torch's einsum."""
    binder = binder_of(equation, tensors, **options)
    problem, split = binder.problem, {}
    for label in rng.sample(list(problem.sizes), len(problem.sizes)):
        if (size := problem.sizes[label]) > 1:
            finer = {**split, label: rng.randrange(1, size)}
            split = finer if chunk_count(problem, finer) <= most else split
    recipe = Recipe()
    if problem.dtype is not None and rng.random() < 0.7:
        recipe = default_recipe(problem, good_paths(problem, binder.torch_path)[0])
    runner = binder.chunked(replace(recipe, split=split), split)
    runner.prepare()
    return runner(tensors)


def with_peak(call):
    """What `call` returns, and the most bytes that it held, kernels' temporaries included."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return result, max(itertools.accumulate(sizes), default=0)
