"""`serve_models.py FOLDER CALL...` makes this folder's calls as `serve.py` makes its own."""

import sys
from pathlib import Path

import serve
import torch
from model_calls import CALLS, HERE

import autolayout


def fresh(name):
    torch.manual_seed(0)
    return CALLS[name]()


def outputs(function, args):
    """The results, and the gradients of the arguments that ask for them."""
    wanted = [x for x in args if x.requires_grad]
    with torch.set_grad_enabled(bool(wanted)):
        result = function(*args)
    results = list(result) if isinstance(result, tuple) else [result]
    if wanted:
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(2))
        results += torch.autograd.grad(result, wanted, weights)
    return [x.detach() for x in results]


def with_corner(x, value, sides):
    """A copy that holds `value` at the start of its last two dimensions."""
    x = x.clone()
    x[..., : sides[0], : sides[1]] = value
    return x


def with_outlier(x):
    x = x.clone()
    x.view(-1)[x.numel() // 3 + 5] = 1e8
    return x


DATA = {
    "noise": torch.clone,
    "one sign": lambda x: x.abs() / 4 + 1,
    "hole": lambda x: with_corner(x, 0.0, (7, 7)),
    "outlier": with_outlier,
    "masked": lambda x: with_corner(x, -torch.inf, (4, 4)),
}


def fault(call, change):
    """How the call differs from the plain one once its first argument is changed, if it does."""
    first, *rest = call.args
    args = change(first.detach()).requires_grad_(first.requires_grad), *rest
    try:
        for got, want in zip(outputs(call.fast, args), outputs(call.function, args), strict=True):
            usual = float(want.float().abs().nan_to_num(0, 0, 0).median())
            share = 2e-4 if want.is_floating_point() else 0
            torch.testing.assert_close(
                got, want, rtol=share, atol=share * usual, equal_nan=True, check_stride=True
            )
            assert not got[want == 0].any(), "an exact zero is not zero"
    except (AssertionError, autolayout.PlanMissError) as error:
        return str(error)
    return None


def operators_in(function, args):
    with torch.autograd.profiler.profile() as profile:
        outputs(function, args)
    return sorted({event.name for event in profile.function_events})


def observe(name):
    call = fresh(name)
    outputs(call.fast, call.args)
    ran = operators_in(call.fast, call.args)
    faults = {kind: fault(call, change) for kind, change in DATA.items()}
    with torch.set_grad_enabled(call.args[0].requires_grad):
        report = autolayout.explain(call.fast, *call.args)
    return {
        "source": report.source,
        "winner": report.winner,
        "faults": faults,
        "ran": ran,
        "plain ran": operators_in(call.function, call.args),
    }


if __name__ == "__main__":
    serve.main(Path(sys.argv[1]), sys.argv[2:], HERE, observe)
