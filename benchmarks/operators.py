"""The strategy `operators` and `patch(operators=True)`: speed over the plain program, warm."""

import argparse
import copy
import functools
import sys
import timeit
from statistics import geometric_mean

import torch
from torch import nn

import autolayout
from benchmarks import harness
from benchmarks.cases import models

only_operators = functools.partial(autolayout.dispatch, strategies=["operators"])


def patched(function):
    def run():
        with autolayout.patch(operators=True):
            return function()

    return run


def gain(name, plain, ours, options, **others):
    """Other contestants' gains are returned after ours."""
    first = harness.once(ours)
    for _ in range(3):
        ours()
    times = harness.interleaved({"plain": plain, "ours": ours, **others}, options.seconds)
    gains = [times["plain"] / seconds for seconds in list(times.values())[1:]]
    print(f"{name:24}{gains[0]:7.2f}x of {1e3 * times['plain']:.4g} ms; first call {first:.1f} s")
    return gains if others else gains[0]


def _training_step(model, x, wrap):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    forward = wrap(model)

    def step():
        optimiser.zero_grad()
        loss = forward(x).square().mean()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def training(options):
    for name in ("unet", "resnet18", "distilbert_query"):
        model, x = models.load(name)
        x = models.tokens(8, 64) if name == "distilbert_query" else x
        model = nn.Sequential(model, nn.Dropout(0.1)).train()
        plain = _training_step(copy.deepcopy(model), x, lambda module: module)
        ours, histories = _training_step(model, x, autolayout.dispatch), []
        for step in (plain, ours):
            torch.manual_seed(0)
            histories.append((torch.stack([step() for _ in range(3)]), torch.get_rng_state()))
        torch.testing.assert_close(*histories, rtol=1e-3, atol=0)
        yield (found := gain(f"training {name}", plain, ours, options))
        if name != "distilbert_query":
            harness.target(f"training {name}", found, at_least=1.25, unit="x")


@torch.no_grad()
def serving(options):
    gains = []
    for name in models.SERVED:
        model, x = models.load(name)
        plain, ours = functools.partial(model, x), functools.partial(only_operators(model), x)
        gains.append(gain(name, plain, ours, options))
        assert (ours() - plain()).norm() < 1e-4 * plain().norm()
    harness.target("models, geometric mean", geometric_mean(gains), at_least=1.3, unit="x")
    return gains


def cp(options):
    import tensorly
    from tensorly.decomposition import parafac

    tensorly.set_backend("pytorch")
    x = torch.randn(50, 50, 50, 50)

    def plain():
        return parafac(x, 16, n_iter_max=10, init="random", random_state=0, tol=0).factors

    yield (found := gain("tensorly CP", plain, patched(plain), options))
    torch.testing.assert_close(patched(plain)(), plain(), rtol=1e-2, atol=1e-2)
    harness.target("tensorly CP", found, at_least=1.5, unit="x")


def mace(options):
    from benchmarks.cases.mace import forces_on_water

    plain = forces_on_water()
    yield (found := gain("MACE forces", plain, patched(plain), options))
    assert (patched(plain)() - plain()).norm() < 1e-4 * plain().norm()
    harness.target("MACE forces", found, at_least=1.5, unit="x")


@torch.no_grad()
def xlnet(options):
    """Its attention is written with `torch.einsum`. It has the base model's layers."""
    import transformers

    config = transformers.XLNetConfig(d_model=768, n_layer=12, n_head=12, d_inner=3072)
    plain = functools.partial(transformers.XLNetModel(config).eval(), models.tokens(2, 128))
    yield gain("XLNet", plain, patched(plain), options)
    torch.testing.assert_close(patched(plain)()[0], plain()[0], rtol=1e-3, atol=1e-3)


def _running_maximum(x):
    """The values of `cummax(2)`, without its indices."""
    values = x.clone()
    for row in range(1, x.size(2)):
        torch.maximum(values[:, :, row - 1], x[:, :, row], out=values[:, :, row])
    return values


@torch.no_grad()
def reported(options):
    """Each beside the cure from its report."""
    volume, image = torch.randn(2, 48, 192, 256), torch.randn(3, 96, 128, 128)
    table, rows = nn.Embedding(30000, 96), torch.randint(30000, (256, 128))
    dense, table.weight = table.weight, nn.Parameter(table.weight.T.contiguous().T)
    a, b = torch.randint(-1000, 1000, (600, 700)), torch.randint(-1000, 1000, (700, 500))
    argmax = torch.compile(lambda x: x.argmax(0))
    cases = {
        "cummax": (lambda x: x.cummax(2), (volume,), lambda: _running_maximum(volume)),
        "embedding": (table, (rows,), lambda: nn.functional.embedding(rows, dense)),
        "argmax": (lambda x: x.argmax(0), (image,), lambda: argmax(image)),
        "int64 product": (torch.mm, (a, b), lambda: (a.double() @ b.double()).long()),
    }
    for name, (function, args, cure) in cases.items():
        plain, ours = (functools.partial(x, *args) for x in (function, only_operators(function)))
        found, cured = gain(name, plain, ours, options, cure=cure)
        torch.testing.assert_close(ours(), plain(), rtol=0, atol=0)
        wanted = 3 if name == "int64 product" else round(0.8 * cured, 1)
        harness.target(name, found, at_least=wanted, unit="x")
        yield found


def overhead(options):
    x = torch.randn(4, 4)

    def microseconds(function):
        return min(timeit.repeat(functools.partial(function, x, x), number=1000, repeat=5)) * 1e3

    for name, function, limit in (("a short mm", torch.mm, 5), ("add", torch.add, 0.1)):
        measure = functools.partial(microseconds, function)
        pairs = [(measure(), patched(measure)()) for _ in range(10)]
        before, after = map(min, zip(*pairs, strict=True))
        harness.target(f"added to {name}", after - before, at_most=limit, unit=" µs")
    return []


def main():
    parts = {x.__name__: x for x in (overhead, reported, training, serving, cp, mace, xlnet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seconds", type=float, default=5.0, help="timing per case")
    options = parser.parse_args()
    torch.manual_seed(0)
    with harness.empty_cache():
        gains = [found for name in options.parts for found in parts[name](options)]
    if gains:
        harness.target("the worst of all", min(gains), at_least=0.95, unit="x")
    return harness.exit_code()


if __name__ == "__main__":
    sys.exit(main())
