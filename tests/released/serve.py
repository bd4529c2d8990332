"""`serve.py FOLDER CALL...` makes released calls in `strict` mode, and writes what it saw.

It is a process of its own, since the library reads the machine only once.
"""

import json
import shutil
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import machine
import torch
from released_calls import CALLS, HERE

import autolayout


def fresh(name):
    torch.manual_seed(0)
    return CALLS[name]()


def finish(call, result):
    """The result, and the gradients of the call's arguments."""
    wanted = [x for x in call.args if isinstance(x, torch.Tensor) and x.requires_grad]
    return result, torch.autograd.grad(result.square().sum(), wanted) if wanted else ()


def assert_like_plain(name, call, result):
    twin = fresh(name)
    with twin.context():
        plain = twin.plain()
    half = getattr(plain, "dtype", None) in (torch.bfloat16, torch.float16)
    rtol, atol = (0.03, 0.1) if half else (1e-3, 5e-3)
    torch.testing.assert_close(finish(call, result), finish(twin, plain), rtol=rtol, atol=atol)
    if "out" in call.options:
        torch.testing.assert_close(torch.as_tensor(call.options["out"]), result, rtol=0, atol=0)
    elif call.options.get("layout") == "contiguous":
        assert result.is_contiguous()


def observe(name):
    call, before = fresh(name), autolayout.stats().loaded
    with call.context():
        first = call.run()
        with torch.autograd.profiler.profile() as profile:
            second = call.run()
        report = call.explain()  # It comes last, so that it shows a plan that was dropped.
    if name == "dispatch: left alone":  # It writes to its argument, which is its result.
        assert first is second
        torch.testing.assert_close(first, fresh(name).args[0] + 3)
    else:
        assert_like_plain(name, call, first)
        torch.testing.assert_close(second, first)
    return {
        "source": report.source,
        "winner": report.winner,
        "plans": autolayout.stats().loaded - before,
        "ran": Counter(event.name for event in profile.function_events),
    }


def outcome(observe, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", autolayout.AutolayoutWarning)
        try:
            return observe(name)
        except Exception:
            return {"error": traceback.format_exc()}


def main(folder, names, pinned=HERE, observe=observe):
    machine.pretend()
    store = folder / "store" / "autolayout-store"
    store.mkdir(mode=0o700, parents=True)
    shutil.copyfile(pinned / "cache.db", store / "cache.db")
    sources = {
        "store": {"cache_dir": store.parent},
        "bundle": {"cache_dir": folder / "empty", "plans": [pinned / "bundle.json"]},
    }
    seen = {}
    for source, settings in sources.items():
        with autolayout.configure(mode="strict", **settings):
            seen[source] = {name: outcome(observe, name) for name in names}
    with autolayout.configure(cache_dir=folder / "imported"):
        seen["fit"] = autolayout.import_plans(pinned / "bundle.json").fit
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
