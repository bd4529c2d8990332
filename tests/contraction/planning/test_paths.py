import random

import opt_einsum.testing
import pytest
import torch

from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.paths import is_valid, path_seconds, walk
from tests.contraction.random_calls import binder_of, random_call


def planned(equation, shapes):
    binder = binder_of(equation, [torch.empty(shape, device="meta") for shape in shapes])
    return binder, good_paths(binder.problem, binder.torch_path)


def largest_intermediate(problem, path):
    links = walk(problem.live_strides(), problem.result.labels, path)
    return max(problem.count(link.output) for link in links)


@pytest.mark.parametrize("operands", [3, 5, 8, 12])
def test_paths_are_valid_and_no_worse_than_torchs(operands):
    rng = random.Random(operands)
    for _ in range(20):
        binder = binder_of(*random_call(rng, torch.float32, operands))
        paths = good_paths(binder.problem, binder.torch_path)
        assert all(is_valid(path, operands) for path in paths)
        best, torchs = (path_seconds(binder.problem, p) for p in (paths[0], binder.torch_path))
        assert best <= torchs * (1 + 1e-9)


def test_a_clique_needs_no_intermediate_of_four_labels():
    binder, paths = planned("ab,ac,ad,bc,bd,cd->a", [(520, 520)] * 6)
    assert largest_intermediate(binder.problem, paths[0]) == 520**3


def test_small_factors_merge_before_they_meet_a_big_core():
    features = "ijklmnopqrstuv"
    equation = ",".join(f"a{x}" for x in features) + f",{features}->a"
    binder, paths = planned(equation, [(300, 2)] * 14 + [(2,) * 14])
    assert largest_intermediate(binder.problem, binder.torch_path) == 300 * 2**13
    assert largest_intermediate(binder.problem, paths[0]) <= 300 * 2**9


def test_the_search_is_repeatable():
    equation, shapes = opt_einsum.testing.rand_equation(30, 3, seed=1, d_max=3)
    assert planned(equation, shapes)[1] == planned(equation, shapes)[1]


@pytest.mark.parametrize(
    "path", [(), ((0, 1),), ((0, 0), (3, 2)), ((0, 3), (1, 2)), ((0, 1), (2, 4))]
)
def test_invalid_paths_are_recognised(path):
    assert not is_valid(path, 3)
