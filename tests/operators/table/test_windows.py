"""`unfold` as one copy."""

import pytest
import torch
import torch.nn.functional as F

from tests.data_kinds import like
from tests.operators.forcing import check, each_candidate

IMAGES = {
    "contiguous": lambda: torch.randn(2, 3, 9, 21),
    "channels last": lambda: torch.randn(2, 9, 21, 3).permute(0, 3, 1, 2),
    "a slice without a batch": lambda: torch.randn(4, 20, 23).double()[1:, 1::2, 2:],
    "expanded": lambda: torch.randn(1, 1, 9, 21).bfloat16().expand(2, 3, -1, -1),
    "infinite": lambda: like(torch.empty(1, 1, 9, 21), "infinite"),
}
# The size of a window, the dilation, the padding and the stride.
SETTINGS = [
    (3, 1, 1, 1),
    ((1, 8), 1, 0, (1, 3)),
    ((2, 3), (3, 2), (0, 4), (2, 5)),
    ((9, 21), 1, 0, 1),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("name", IMAGES)
def test_each_candidate_gives_torchs_windows(name, settings):
    x = IMAGES[name]()
    assert "im2col: blocked" in check(lambda: F.unfold(x, *settings), tolerance=0)


def test_the_result_has_memory_of_its_own():
    x = torch.ones(1, 2, 3, 4)
    for result, _ in each_candidate(lambda: F.unfold(x, 1)):
        result.zero_()
    assert x.all()


def test_a_window_that_is_too_large_raises_torchs_error():
    with pytest.raises(RuntimeError, match="sliding blocks"):
        list(each_candidate(lambda: F.unfold(torch.ones(1, 2, 3, 4), 5)))
