"""Each operator that Inductor may compile, against torch's kernel on values of every size.

The tests run it for float32. `make sweep-inductor` runs it for each dtype and vector width, and
with sizes that are symbols.
"""

import argparse
import contextlib
import math
import operator
import sys
from unittest import mock

import torch
import torch.nn.functional as F

from autolayout.functions.strategies import decompositions, inductor
from tests.data_kinds import KINDS, assert_same_elements, like

aten = torch.ops.aten
SHAPE = 41, 70  # No vector width divides these.
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
OF_ONE_FLOAT = (
    *("reciprocal", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "log10", "log1p", "sin", "cos"),
    *("tan", "tanh", "sigmoid", "asin", "acos", "atan", "floor", "ceil", "round", "trunc"),
    *("isnan", "isinf"),
)


def moves(x, y):
    alike = {"dtype": x.dtype, "device": x.device}
    written, row = x.clone(), y.clone()
    written[1:-1, 2:5] = y[2:, :3]
    row[3] = x[4]
    return {
        "views": x.t().unsqueeze(0).transpose(1, 2).squeeze(0).detach()[None].squeeze()[:, 1:][2]
        .expand(2, -1)[None, ..., None].squeeze((0, 3)).clone(),
        "reshape": x.t().reshape(-1).view(x.shape).clone(),
        "split": x.split(30, 1)[1].clone(),
        "split_with_sizes": x.split([3, x.shape[1] - 3], 1)[0].clone(),
        "unbind": x[:3].unbind()[1].clone(),
        "diagonal": x.diagonal(1).clone(),
        "unfold": x.unfold(1, 3, 2).clone(),
        "as_strided": x.as_strided((5, 4), (3, 2), 1).clone(),
        "written": written,
        "written row": row,
        "slice_backward": aten.slice_backward(x[:, :5], x.shape, 1, 2, 7, 1),
        "select_backward": aten.select_backward(x[0], x.shape, 0, 2),
        "cat": torch.cat([x, y], 1),
        "stack": torch.stack([x, y]),
        "pad": F.pad(x, (1, 2, -1, 3), value=-0.0),
        "repeat": x.repeat(2, 1),
        "roll": x.roll((2, -5), (0, 1)),
        "roll by one": x.roll(1, -1),
        "flip": x.flip(1),
        "tril": x.tril(1),
        "triu": x.triu(-2),
        "constants": torch.where(x > y, x.new_tensor([1] * 70)[:1], x.new_full((1,), 3)),
        "zeros": x + torch.zeros_like(x) + x.new_zeros(1) + torch.zeros(1, **alike),
        "ones": x * torch.ones_like(x) * x.new_ones(1) * torch.ones(1, **alike),
        "fill": torch.empty_like(x).fill_(2) * torch.full_like(x, 0) * x,
        "empty": torch.empty(x.shape, **alike).copy_(x[0]),
        "arange": torch.arange(x.shape[1], device=x.device) * torch.arange(2, 3, device=x.device)
        + torch.arange(5, 8, 4, device=x.device),
        **{f"to {to}": x.to(to) for to in (torch.bool, torch.float32, torch.float64)},
        "narrowed": torch.stack([x.float().half().float(), x.float().bfloat16().float()]),
        "from bool": (x > y).to(x.dtype),
    }  # fmt: skip


def arithmetic(x, y):
    p, q = x > 0, y > x
    return {
        "add": x + y, "sub": x - y, "mul": x * y, "div": x / y, "neg": -x, "abs": x.abs(),
        "plus zero": x + 0, "minus itself": x - x, "times zero": x * 0, "over itself": x / x,
        "scalars": aten.div.Scalar(aten.mul.Scalar(aten.add.Scalar(x, 2), 3), 7),
        "rsub": 1 - x, "sign": x.sign(), "relu": x.relu(),
        "there and back": (x + y) - y, "product and sum": x * y + x,
        "where": torch.where(q, x, 0), "masked_fill": x.masked_fill(q, 5),
        "clamp": x.clamp(0, 2), "clamp_min": x.clamp_min(0), "clamp_max": x.clamp_max(0),
        **{name: getattr(operator, name)(x, y) for name in COMPARISONS},
        **{f"{name} number": getattr(operator, name)(x, 1) for name in COMPARISONS},
        "logical": p.logical_and(q).logical_or(x.logical_not()).logical_xor(y),
        "bitwise": (p & q) | (~p ^ q),
        "bools": (p + q) * (p == q) + (p != (y > 1)) + p.where(y > 1, q) + p.maximum(q),
        "bools in order": (p < q) ^ (p >= (y > 1)),
        "bools and numbers": p * 2.5 + (q + 1), "masking": x * p, "above a half": x > 0.5,
        "with a float": x * 1.5 + 2.5, "with float64": x + y.double(), "with int64": x * (p + 2),
        "any": q.any(), "any dim": p.any(1), "any dims": q.any((0, 1)),
        "all": p.all(), "all dim": p.all(0), "count": q.sum(0),
        # Torch's own kernels give either zero for these, by the element's place.
        "either maximum": x.maximum(y), "either minimum": x.minimum(y),
        "either amax": x.amax(1), "either amin": x.amin(0),
        "either max": x.max(), "either min": x.min(),
    }  # fmt: skip


def of_floats(x, y):
    return {
        **{name: getattr(torch, name)(x) for name in OF_ONE_FLOAT},
        "atan2": x.atan2(y), "hypot": x.hypot(y), "pow": x.pow(y),
        **{f"pow {power}": x**power for power in (1, 2, 3, 0.5, -0.5, -1, -2, 12, 1.75)},
        "times minus zero": x * -0.0, "tenth": x / 10, "scaled": x * 0.1,
        "silu": F.silu(x), "leaky_relu": F.leaky_relu(x, 0.25), "hardtanh": F.hardtanh(x),
        "softmax": x.softmax(1), "softmax down": x.softmax(0),
        "threshold_backward": aten.threshold_backward(y, x, 0),
        "leaky_relu_backward": aten.leaky_relu_backward(y, x, 0.25, False),
        "sigmoid_backward": aten.sigmoid_backward(y, x.sigmoid()),
    }  # fmt: skip


def sums(x, y):
    """Their errors are judged by `terms_of_sums`."""
    return {
        "sum": x.sum(), "rows": x.sum(1, keepdim=True), "columns": x.sum(0), "few": x[:, :3].sum(1),
        "mean": x.mean(), "means": x.mean(-1), "log_softmax": x.log_softmax(1),
        "mv": x @ y[0], "dot": x[0] @ y[0],
        "tanh_backward": aten.tanh_backward(y, x.tanh()),
        "softmax_backward": aten._softmax_backward_data(y, x.sigmoid(), 1, x.dtype),
    }  # fmt: skip


def terms_of_sums(x, y):
    x, y = x.double(), y.double()
    terms, share = sums(*(t.abs().nan_to_num(0, 0) for t in (x, y))), x.sigmoid()
    terms["log_softmax"] = x.log_softmax(1).abs().nan_to_num(0, 0) + 1
    terms["tanh_backward"] = y = y.abs().nan_to_num(0, 0)
    terms["softmax_backward"] = share * (y + (y * share).sum(1, keepdim=True))
    return terms


def everything(x, y, target):
    target.copy_(y)
    found = moves(x, y) | arithmetic(x, y) | {"target": target}
    return found | (of_floats(x, y) | sums(x, y) if x.is_floating_point() else {"sum": x.sum(1)})


def pairs(dtype):
    """Each kind of data, every pair of special values, and values of every magnitude."""
    generator, count = torch.Generator().manual_seed(0), math.prod(SHAPE)
    if dtype.is_floating_point:
        blank, limits = torch.empty(SHAPE, dtype=dtype), torch.finfo(dtype)
        for kind in KINDS:
            yield kind, like(blank, kind), like(blank, kind, seed=1)
        edges = [0, limits.tiny * limits.eps, limits.tiny, limits.eps, 0.5, 1, 1.5, 2, 2.5, 3]
        edges += [1 + limits.eps, 1 - limits.eps, math.pi, math.log(limits.max), 1 / limits.eps]
        edges += [limits.max**0.5 * 2, limits.max, math.inf, math.nan]
        low, high = math.log2(limits.tiny * limits.eps), math.log2(limits.max)
    else:
        high = math.log2(torch.iinfo(dtype).max) - 0.01
        low, edges = -1, [0, 1, 2, 3, 2**24 + 1, torch.iinfo(dtype).max]
    special = torch.tensor(edges, dtype=torch.float64 if dtype.is_floating_point else None)
    special = torch.cat([special, -special]).to(dtype)
    grid = torch.cartesian_prod(special, special)
    yield "special", *grid.repeat(count // len(grid) + 1, 1)[:count].T.reshape(2, *SHAPE).clone()
    for name, span in {"every size": (low, high), "moderate": (-8, min(11, high))}.items():
        sizes = torch.empty(2, *SHAPE, dtype=torch.float64).uniform_(*span, generator=generator)
        signs = torch.randint(2, sizes.shape, generator=generator) * 2 - 1
        yield name, *(sizes.exp2() * signs).to(dtype)


@contextlib.contextmanager
def recording():
    """Yields the names of what Inductor compiles, what is left to torch, and what is decomposed."""
    seen = {"compiled": set(), "left": set(), "decomposed": set()}
    is_fusible = inductor.is_fusible

    def judge(name, *rest):
        answer = is_fusible(name, *rest)
        seen["compiled" if answer else "left"].add(name)
        return answer

    def noting(name, function):
        def decompose(*args, **kwargs):
            result = function(*args, **kwargs)
            seen["decomposed"] |= set() if result is NotImplemented else {name}
            return result

        return decompose

    table = {key: noting(str(key), each) for key, each in decompositions.table().items()}
    with (
        mock.patch.object(inductor, "is_fusible", judge),
        mock.patch.object(decompositions, "table", lambda: table),
        torch._inductor.config.patch(fx_graph_cache=False),  # A hit would skip both.
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield seen


def differences(dtype, device="cpu", dynamic=False):
    """The first difference of each case."""
    torch.compiler.reset()
    compiled = torch.compile(everything, backend=inductor.backend, dynamic=dynamic, fullgraph=True)
    found = {}
    for kind, x, y in pairs(dtype):
        x, y = x.to(device, copy=True), y.to(device, copy=True)
        got, plain = (run(x, y, torch.empty_like(x)) for run in (compiled, everything))
        terms = terms_of_sums(x, y) if dtype.is_floating_point else {}
        for name, value in plain.items():
            ours = got[name]
            if name in terms:  # Whether the terms overflow depends on their order.
                count = x.numel() // value.numel() if "mean" in name else 1
                ours = torch.where(terms[name] * count > torch.finfo(dtype).max, value, ours)
            try:
                assert_same_elements(
                    ours,
                    value,
                    terms=terms.get(name, _at_least_tiny(value)),
                    roundings=8,
                    signed_zeros=not name.startswith("either"),
                    label=f"{name} on {kind}",
                )
            except AssertionError as error:
                found.setdefault(name, str(error))
    return list(found.values())


def _at_least_tiny(value):
    """One kernel may round to zero what another rounds to the smallest number."""
    return (
        value.abs().clamp(min=torch.finfo(value.dtype).tiny) if value.is_floating_point() else None
    )


def main():
    every = ["float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8"]
    parser = argparse.ArgumentParser("python -m tests.sweep.fusible", description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=every)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dynamic", action="store_true", help="with sizes that are symbols")
    options, failed = parser.parse_args(), False
    for name in options.dtypes:
        with recording() as seen:
            found = differences(getattr(torch, name), options.device, options.dynamic)
        left = " ".join(sorted(seen["left"])) or "nothing"
        print(f"{name}: {len(found)} cases differ; left to torch: {left}", *found, sep="\n  ")
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
