"""The released plans of operators and graphs are still found, run, and give the plain results."""

import json
import shutil
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
WINNERS = json.loads((HERE / "winners.json").read_text())

pytestmark = [
    pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="keys hold Python 3.11's bytecode"),
    pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler"),
]

# What the profiler sees inside torch's own convolution, and inside its own matrix product.
CONVOLUTION, PRODUCT = "aten::_convolution", "aten::resolve_conj"
# For each call, what only the plain call does.
REPLACED = {
    "packed convolution": [CONVOLUTION],
    "packed product": [PRODUCT],
    "packed transposed": [CONVOLUTION],
    "winograd 2": [CONVOLUTION],
    "winograd 4": [CONVOLUTION],
    "depthwise": [CONVOLUTION],
    "onednn convolution": [CONVOLUTION],
    "onednn product": [PRODUCT],
    "mkl": [PRODUCT],
    "backward": [CONVOLUTION],
    "across": ["aten::as_strided"],
    "across, a scan": ["aten::to"],
    "einsum": [PRODUCT],
    "cnn": [CONVOLUTION, PRODUCT, "aten::batch_norm", "aten::max_pool2d"],
    "saved cnn": [CONVOLUTION, PRODUCT, "aten::batch_norm", "aten::max_pool2d"],
    "transformer": [PRODUCT, "aten::layer_norm", "aten::scaled_dot_product_attention"],
    "decoder": [CONVOLUTION, "aten::batch_norm", "aten::upsample_bilinear2d"],
}
# For the calls that still end in torch's kernels, what only their plans do.
ADDED = {
    "relayout": "aten::empty_strided",
    "moved_axis": "aten::movedim",
    "compiled": "compiled graph",
}
# Through several layers, an outlier's rounding reaches every result of the plain call too.
CASES = [
    (name, kind)
    for name, winner in WINNERS.items()
    for kind in ("noise", "one sign", "hole", "outlier", "masked")
    if (winner, kind) != ("graph", "outlier")
]


@pytest.fixture(scope="module")
def seen(serve):
    return serve(HERE / "serve_models.py", list(WINNERS))


@pytest.fixture(params=["store", "bundle"])
def call(seen, request, name):
    found = seen[request.param][name]
    assert "error" not in found, found["error"]
    return found


@pytest.mark.parametrize("name", WINNERS)
def test_a_released_plan_is_found(call, name):
    assert (call["source"], call["winner"]) == ("cache", WINNERS[name])


@pytest.mark.parametrize("name", [*REPLACED, *ADDED])
def test_its_tuned_code_runs(call, name):
    ran, plain = set(call["ran"]), set(call["plain ran"])
    if name in REPLACED:
        assert set(REPLACED[name]) <= plain - ran
    else:
        assert ADDED[name] in ran - plain


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_its_results_are_those_of_the_plain_call(call, name, kind):
    assert call["faults"][kind] is None


def test_every_plan_fits_its_machine(seen):
    assert seen["fit"] == len(json.loads((HERE / "bundle.json").read_text())["plans"])
