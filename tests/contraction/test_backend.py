"""`backend="autolayout"` in opt_einsum, cotengra and quimb."""

import cotengra
import numpy as np
import opt_einsum
import pytest
import torch

import autolayout
from autolayout.contraction import api
from autolayout.support.tables import forget_bindings
from tests.contraction.networks import assert_close, network, reference

pytestmark = pytest.mark.usefixtures("frozen")


@pytest.mark.parametrize("axes", [0, 1, 2, (1, 0), ([2, 1], [1, 0]), ([-1], [-2]), ((), ())])
def test_tensordot(axes):
    a, b = np.random.rand(2, 3, 3), np.random.rand(3, 3, 4)
    found = autolayout.tensordot(a, torch.from_numpy(b), axes)
    assert_close(found, torch.from_numpy(np.tensordot(a, b, axes)))
    assert found.is_contiguous()


def test_tensordot_of_more_axes_than_torch_has_letters():
    a = torch.rand([2, 3] + [1] * 28, dtype=torch.float64)
    found = autolayout.tensordot(a, a, ([0], [0]))
    assert found.dim() == 58
    assert_close(found.squeeze(), a.squeeze().T @ a.squeeze())


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (([0], [0]), r"\[1\] in a, but \[3\]"),
        (([1, -1], [0, 1]), "distinct"),
        (3, "a of"),
        (-1, "negative"),
    ],
)
def test_bad_axes(axes, message):
    with pytest.raises(ValueError, match=message):
        autolayout.tensordot(torch.ones(1, 3), torch.ones(3, 3), axes)


def test_transpose_is_a_view_unless_the_array_is_read_only():
    array = np.zeros((2, 3, 4))
    autolayout.transpose(array, (1, 2, 0))[2, 3, 1] = 5
    array.flags.writeable = False
    autolayout.transpose(array)[3, 2, 1] += 1
    assert array[1, 2, 3] == 5


def by_quimb(equation, *tensors):
    from quimb import tensor

    terms, output = equation.split("->")
    parts = [
        tensor.Tensor(x, tuple(term)) for x, term in zip(tensors, terms.split(","), strict=True)
    ]
    whole = tensor.TensorNetwork(parts)
    return whole.contract(
        all, output_inds=tuple(output), optimize="greedy", backend="autolayout"
    ).data


def by_cotengra_in_slices(equation, *tensors):
    tree = cotengra.einsum_tree(equation, *[x.shape for x in tensors], optimize="greedy")
    return tree.slice(target_slices=4).contract(tensors, backend="autolayout")


@pytest.mark.parametrize(
    "contract",
    [
        lambda *given: opt_einsum.contract(*given, backend="autolayout"),
        lambda *given: cotengra.einsum(*given, optimize="greedy", backend="autolayout"),
        by_cotengra_in_slices,
        by_quimb,
    ],
)
def test_libraries_with_gradients(contract):
    equation, tensors = network(8, count=16, sizes=(2, 3))
    tensors = [x.requires_grad_() for x in tensors]
    forget_bindings()
    results = contract(equation, *tensors), reference(equation, *tensors)
    assert len(api._bindings) > 5
    assert_close(*results)
    for pair in zip(*(torch.autograd.grad(x.sum(), tensors) for x in results), strict=True):
        assert_close(*pair)


def test_tensordot_promotes_and_takes_axes_as_numpy_does():
    a, b = np.random.rand(3, 4), np.random.rand(4, 5) * 1j
    assert_close(autolayout.tensordot(a, b, np.array(1)), torch.from_numpy(a @ b))
    assert autolayout.transpose(a[0], 0).tolist() == a[0].tolist()
