"""`isin` by a table of flags."""

import pytest
import torch

from tests.operators.forcing import check

LOW, HIGH = -(2**63), 2**63 - 1
ELEMENTS = torch.tensor([*range(-20, 76), LOW, LOW + 1, HIGH - 1, HIGH]).view(10, 10)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("elements", [ELEMENTS, ELEMENTS.T, ELEMENTS[::2, 3], ELEMENTS[2, 3]])
@pytest.mark.parametrize("members", [3, [HIGH], [[4, -7], [4, 0]], list(range(-3, 12))], ids=str)
def test_flags_give_torchs_result(members, elements, invert):
    ran = check(lambda: torch.isin(elements, torch.tensor(members), invert=invert))
    assert ran == {"isin.Tensor_Tensor: flags"}


@pytest.mark.parametrize(
    "members, options",
    [
        ([], {}),
        ([0, 10**9], {}),
        ([LOW, LOW + 1], {}),
        ([HIGH - 1, HIGH], {}),
        ([0.5, 2.0], {}),
        ([1, 2], {"assume_unique": True}),
    ],
)
def test_the_rest_is_left_to_torch(members, options):
    members = torch.tensor(members, dtype=None if members else torch.int64)
    assert not check(lambda: torch.isin(ELEMENTS, members, **options))
