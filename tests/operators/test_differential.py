"""Each candidate is bound on noise, and then compared element by element on data of other kinds."""

import math
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.data_kinds import (
    FINITE_KINDS,
    KINDS,
    assert_same_elements,
    in_float64,
    like,
    sum_of_terms,
)
from tests.marks import needs_compiler
from tests.operators.forcing import check, each_candidate, forced

# How many roundings of its terms an element may be off, where that is more than 16.
_ROUNDINGS = {
    "convolution: winograd(2)": 64,
    "convolution: winograd(4)": 128,
    "convolution_backward: winograd": 512,
    # These add up blocks of 256 terms in a row, and oneDNN of about a thousand.
    "convolution: packed": 32,
    "mm: packed": 32,
    "mm: onednn": 128,
    "mm: mkl(7)": 128,  # It hands long sums to oneDNN.
    "convolution_backward: relayout(0,2,3,1)": 64,
    "convolution_backward: relayout(0,2,3,1; compiled)": 64,
}


class Expected(NamedTuple):
    plain: object
    exact: object
    terms: object


def compare(function, cases, terms=sum_of_terms, signed_zeros=False):
    """`cases` has the arguments by their labels, and the first binds the candidates.

    Returns the labels of the cases that each candidate has computed itself.
    """
    expected = {
        label: Expected(function(*args), in_float64(function, *args), terms(function, *args))
        for label, args in cases.items()
    }

    computed, index, count = defaultdict(set), 0, 1
    while index < count:
        with forced(index) as forcing:
            results = []
            for label, args in cases.items():
                forcing.ran = set()
                results.append((label, function(*args), forcing.ran))
        index, count = index + 1, max(count, forcing.most)
        for label, got, ran in results:
            plain, exact, sizes = expected[label]
            assert_same_elements(
                got,
                plain,
                exact=exact,
                terms=sizes,
                roundings=max([_ROUNDINGS.get(name, 16) for name in ran], default=16),
                signed_zeros=signed_zeros,
                label=f"{label} by {sorted(ran)}",
            )
            for name in ran:
                computed[name].add(label)
    return computed


def weight_of(values):
    return nn.Parameter(values, requires_grad=False)


def varied(*args, kinds=KINDS):
    """Cases in which one argument at a time is of each kind, and the others are noise."""
    noise = [like(x, "noise", at) for at, x in enumerate(args)]
    return {
        (at, kind): [like(x, kind, at) if place == at else x for place, x in enumerate(noise)]
        for at in range(len(args))
        for kind in kinds
    }


def with_steady_weight(cases):
    return {label: [x, weight_of(weight)] for label, (x, weight) in cases.items()}


def convolution(stride=1, padding=1, transposed=False, groups=1):
    def convolve(x, weight):
        settings = [[n] * (x.dim() - 2) for n in (stride, padding, 1)]
        extra = [0] * (x.dim() - 2)
        return torch.convolution(x, weight, None, *settings, transposed, extra, groups)

    return convolve


_WINOGRAD = "winograd(2)", "winograd(4)"
CONVOLUTIONS = {
    "image": (convolution(), (2, 37, 13, 18), (24, 37, 3, 3), _WINOGRAD),
    "unpadded": (convolution(padding=0), (1, 16, 16, 15), (16, 16, 3, 3), _WINOGRAD),
    "volume": (convolution(), (1, 16, 3, 9, 10), (16, 16, 3, 3, 3), _WINOGRAD),
    "back": (convolution(1, 0, True), (1, 32, 11, 12), (32, 20, 3, 3), _WINOGRAD),
    "upwards": (convolution(2, 0, True), (1, 20, 6, 7), (20, 24, 3, 3), ["packed"]),
    "stem": (convolution(2, 2), (1, 3, 17, 19), (24, 3, 5, 5), ["packed"]),
    "depthwise": (convolution(groups=20), (1, 20, 9, 12), (20, 1, 3, 3), ["depthwise"]),
    "depthwise_upwards": (convolution(2, 1, True, 20), (1, 20, 6, 7), (20, 1, 3, 3), ["depthwise"]),
    "line": (convolution(padding=3), (1, 8, 50), (24, 8, 7), ["packed"]),
    "sound": (convolution(padding=70), (2, 1, 400), (2, 1, 141), ["long_filter"]),
    "grouped_sound": (convolution(padding=0, groups=2), (1, 4, 150), (6, 2, 16), ["long_filter"]),
    "long_rows": (convolution(padding=2), (1, 2, 3, 200), (3, 2, 2, 65), ["long_filter"]),
    "pointwise": (convolution(padding=0), (2, 20, 5, 7), (24, 20, 1, 1), ["packed", "product"]),
}


@needs_compiler
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    function, *shapes, methods = CONVOLUTIONS[name]
    computed = compare(function, with_steady_weight(varied(*map(torch.empty, shapes))))
    wanted = {(0, kind) for kind in KINDS} | {(1, kind) for kind in FINITE_KINDS}
    for method in methods:
        assert computed[f"convolution: {method}"] >= wanted, method


def _masked_filters():
    """Weights of which each column reads only some taps, or some channels."""
    weight = like(torch.empty(32, 32, 3, 3), "noise")
    taps, own = torch.arange(9).view(3, 3), torch.eye(32).view(32, 32, 1, 1)
    half = (torch.arange(32) < 16).view(32, 1, 1)
    masks = {
        "causal": taps < 4,
        "faint corner": torch.where(taps == 8, 1e-9, 1.0),
        "faint rim": torch.where(taps == 4, 1.0, 2e-3),
        "identity": own * (taps == 4),
        "own channel": own,
        "blocks": half == half.unsqueeze(1),
        "pruned": like(weight, "noise", 1) > 0,
        "a few zeros": like(weight, "noise", 1) > -2.5,
        "one column apart": 1 - own[:, :1] * half,
        "one channel unread": 1 - own[:1],
        "one channel faint": torch.where(own[:1] > 0, 1e-12, 1.0),
        "one filter of zeros": 1 - own[:, :1] * own[:1],
        "all of them ones": 1 / weight,
    }
    return {name: weight_of(weight * mask) for name, mask in masks.items()}


def _uneven_images():
    """In most, the first channels look even and would hide the others."""
    x = like(torch.empty(1, 32, 14, 13), "noise")
    images = {kind: like(x, kind) for kind in ("noise", "patch", "sparse", "rectified")}
    for count, scale in ((1, 1e12), (3, 1.0), (16, 1e6)):
        for kind in ("patch", "outliers", "zeros"):
            images[count, kind] = torch.cat([x[:, :count] * scale, like(x, kind)[:, count:]], 1)
    images["lines"] = x * (torch.arange(13) % 2)
    images["ramp"] = x * 8.0 ** torch.arange(13)
    images["one sparse channel"] = F.pad(x[:, :1].relu(), (0, 0, 0, 0, 0, 31))
    return images


@needs_compiler
def test_winograd_with_filters_that_read_only_a_part():
    images, weights = _uneven_images(), _masked_filters()
    cases = {(a, b): [images[a], weights[b]] for a in images for b in weights}
    computed = compare(convolution(), cases)
    assert all(computed[f"convolution: {name}"] == set(cases) for name in _WINOGRAD)


def by_winograd(x, weight):
    """The results of both sizes of tile."""
    with torch.no_grad():
        results = list(each_candidate(lambda: F.conv2d(x, weight, padding=1)))
    found = [y for y, forcing in results if any("winograd" in name for name in forcing.ran)]
    assert len(found) == 2
    return found


@needs_compiler
def test_a_causal_filter_gives_the_same_bits_whatever_follows():
    weight, x = _masked_filters()["causal"], like(torch.empty(1, 32, 12, 12), "noise")
    other = torch.cat([x[:, :, :6], like(x, "noise", 1)[:, :, 6:]], 2)
    for first, second in zip(by_winograd(x, weight), by_winograd(other, weight), strict=True):
        assert torch.equal(first[:, :, :6], second[:, :, :6])


@needs_compiler
@pytest.mark.parametrize("kind", ["noise", "rectified", "offset", "hole"])
def test_even_tiles_stay_with_winograd(kind):
    """A direct sum has the same bits for each size of tile, and a transformed one seldom has."""
    x, weight = like(torch.empty(1, 64, 48, 48), kind), like(torch.empty(32, 64, 3, 3), "noise")
    large, small = by_winograd(x, weight_of(weight))
    is_direct = ((large == small) & (large != 0)).all(1)
    assert is_direct.float().mean() < 0.1 and bool(is_direct.any()) == (kind == "hole")


def gradients(padding, wanted, stride=1):
    def backward(y, x, weight):
        settings = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
        made = torch.ops.aten.convolution_backward(y, x, weight, [len(weight)], *settings, wanted)
        return [each for each, is_wanted in zip(made, wanted, strict=True) if is_wanted]

    return backward


@needs_compiler
@pytest.mark.parametrize(("padding", "threads"), [(0, 1), (1, 2), (2, 1)])
def test_the_gradient_of_weights(padding, threads):
    x, weight = torch.empty(2, 19, 15, 14), torch.ones(32, 19, 3, 3)
    y = F.conv2d(x, weight, padding=padding)
    pairs = [(kind, "noise") for kind in KINDS] + [("noise", kind) for kind in KINDS]
    pairs += [("patch", "patch"), ("sparse", "sparse"), ("patch", "fill_value"), ("hole", "patch")]
    cases = {(a, b): [like(y, a), like(x, b, 1), weight] for a, b in pairs}
    # Where values are missing, the loss is masked, so no term has the fill value.
    filled = like(x, "fill_value")
    valid = F.conv2d((filled > 1e6).float(), weight, padding=padding) == 0
    cases["masked loss"] = [like(y, "noise") * valid, filled, weight]
    # The same image twice, with opposite gradients near the fill value.
    masked, near = cases["masked loss"][0][:1], F.max_pool2d((~valid[:1]).float(), 9, 1, 4)
    twice = torch.cat([masked, -masked * near])
    cases["cancelling"] = [twice, filled[:1].repeat(2, 1, 1, 1), weight]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        computed = compare(gradients(padding, [False, True, True]), cases)
    finally:
        torch.set_num_threads(before)
    finite = {(a, b) for a, b in pairs if {a, b} <= set(FINITE_KINDS)}
    assert computed["convolution_backward: winograd"] == finite | {"masked loss", "cancelling"}


@needs_compiler
def test_the_gradient_of_weights_is_left_to_torch_where_most_sums_would_be_plain():
    x, weight = torch.empty(8, 128, 14, 14), torch.ones(128, 128, 3, 3)
    cases = {kind: [like(x, kind), like(x, kind, 1), weight] for kind in ("rectified", "sparse")}
    computed = compare(gradients(1, [False, True, False]), cases)
    assert computed["convolution_backward: winograd"] == {"rectified"}


@needs_compiler
@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradient_of_the_input(stride):
    x, weight = torch.empty(1, 16, 13, 12), torch.empty(32, 16, 3, 3)
    cases = varied(F.conv2d(x, weight, None, stride, 1), weight)
    cases = {label: [y, like(x, "noise"), weight] for label, (y, weight) in cases.items()}
    computed = compare(gradients(1, [True, False, False], stride), cases)
    assert computed["convolution_backward: apart"] >= {(0, kind) for kind in KINDS}
    assert ("convolution: winograd(4)" in computed) == (stride == 1)


@needs_compiler
@pytest.mark.parametrize("depth", [40, 5000])
def test_products(depth):
    cases = with_steady_weight(varied(torch.empty(7, depth), torch.empty(21, depth)))
    cases["both constant"] = [cases[0, "constant"][0], cases[1, "constant"][1]]
    computed = compare(F.linear, cases)
    assert computed["mm: packed"] >= {(0, kind) for kind in KINDS} | {"both constant"}
    assert "mm: onednn" in computed


@needs_compiler
def test_sums_over_many_channels_do_not_drift():
    x, weight = torch.full((2, 1024, 8, 8), 0.7), weight_of(torch.full((16, 1024, 3, 3), 0.1))
    computed = compare(convolution(), {"constant": [x, weight]})
    assert set(computed) >= {f"convolution: {name}" for name in ("packed", *_WINOGRAD)}
    row, weight = torch.full((1, 50_000), 0.1), weight_of(torch.full((16, 50_000), 0.1))
    computed = compare(F.linear, {"constant": [row, weight]})
    assert ("mm: mkl(1)" in computed) == torch.backends.mkl.is_available()


@needs_compiler
@pytest.mark.parametrize("kind", ["positive", "offset"])
def test_the_gradients_over_many_pixels_do_not_drift(kind):
    x, weight = like(torch.empty(1, 16, 300, 300), kind), torch.ones(16, 16, 3, 3)
    computed = compare(gradients(1, [False, True, True]), {kind: [x, x, weight]})
    assert computed["convolution_backward: winograd"] == {kind}
    assert computed["convolution_backward: relayout(0,2,3,1)"] == {kind}


def of_the_largest(function, *args):
    """For what is no plain sum: the largest result, as the size of each one's terms."""
    made = in_float64(function, *args)
    return [x.abs().nan_to_num(0, 0).max().expand(x.shape) for x in made]


def normalised(function, x):
    """The terms of a norm without weights: each element and the mean, over the deviation."""
    finite = x.double().nan_to_num(0, 0, 0)
    of_mean = finite.abs().mean() / (finite.var() + 1e-5).sqrt()
    return [size + of_mean for size in of_the_largest(function, x)]


def volume(x):
    return x.unflatten(2, (3, -1))


def resized(mode, size, **options):
    return lambda x: [F.interpolate(volume(x) if len(size) > 2 else x, size, mode=mode, **options)]


def own_size(function, *args):
    return None


# By the operator, the call and what gives the terms of its results.
ON_IMAGES = {
    "max_pool2d_with_indices": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), own_size),
    "max_pool3d_with_indices": (
        lambda x: F.max_pool3d(volume(x), 2, 2, 1, return_indices=True),
        own_size,
    ),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 7, True), own_size),
    "adaptive_max_pool3d": (lambda x: F.adaptive_max_pool3d(volume(x), (3, 4, 9), True), own_size),
    "avg_pool2d": (lambda x: [F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 24)], sum_of_terms),
    "avg_pool3d": (lambda x: [F.avg_pool3d(volume(x), (3, 8, 5))], sum_of_terms),
    "_adaptive_avg_pool3d": (lambda x: [F.adaptive_avg_pool3d(volume(x), 2)], sum_of_terms),
    "upsample_nearest2d": (resized("nearest", (48, 50)), own_size),
    "upsample_bilinear2d": (resized("bilinear", (47, 97), align_corners=True), sum_of_terms),
    "upsample_trilinear3d": (resized("trilinear", (3, 16, 100)), sum_of_terms),
    "upsample_bicubic2d": (resized("bicubic", (24, 50)), of_the_largest),
    "cumsum": (lambda x: [x.cumsum(1), x.flatten(0, 2).cumsum(0)], sum_of_terms),
    "cummax": (lambda x: x.cummax(1), own_size),
    "min.dim": (lambda x: x.min(2), own_size),
    "sort.stable": (lambda x: x.sort(dim=2, stable=True), own_size),
    "_softmax": (lambda x: [x.softmax(2), x.flatten(0, 2).softmax(0)], own_size),
    "native_batch_norm": (lambda x: [F.batch_norm(x, None, None, training=True)], normalised),
    "native_group_norm": (lambda x: [F.group_norm(x, 2)], normalised),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_torchs_kernels_for_other_layouts(name):
    (function, terms), ran = ON_IMAGES[name], set()
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.empty(1, 20, 24, 25).contiguous(memory_format=layout)
        cases = varied(x) | {
            str(odd): [like(x, "noise").index_fill_(2, torch.arange(8, 24), odd)]
            for odd in (-math.inf, math.nan)
        }
        computed = compare(function, cases, terms, signed_zeros=terms is own_size)
        ran |= {x for x, labels in computed.items() if labels >= {(0, y) for y in FINITE_KINDS}}
    assert any(each.startswith(f"{name}: ") for each in ran)


CONJUGATED = {
    "product": lambda x, y: x[0].mH @ y[0],
    "both factors": lambda x, y: x.conj() @ y.mH,
    "with a bias": lambda x, y: torch.addmm(y[1, 0].conj(), x[0], y[0].mH),
    "expanded": lambda x, y: x[:1].conj().expand(3, -1, -1) @ y,
    "copy": lambda x, y: x.conj().permute(2, 0, 1).contiguous(),
    "gradients": lambda x, y: torch.autograd.grad((x.requires_grad_() @ y).abs().sum(), x),
}


@pytest.mark.parametrize("name", CONJUGATED)
def test_conjugate_views(name):
    x, y = torch.randn(2, 3, 20, 20, dtype=torch.complex128)
    assert check(lambda: CONJUGATED[name](x.detach(), y), searches=True, tolerance=1e-12)
