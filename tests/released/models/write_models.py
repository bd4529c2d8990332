"""Wrote the files of this folder, with commit 25a9319 and `..` on the path. Never run it again.

The clock is made up, so that the candidates which a call favours win, and no plan is provisional.
"""

import json
import shutil
import tempfile

import machine
import torch
from autolayout.tuning.race import Race
from autolayout.tuning.timing import Sample
from model_calls import CALLS, CNN_METHODS, HERE, SAVED, Cnn
from serve_models import fresh, outputs

import autolayout

favoured = list(CNN_METHODS)


def made_up_sample(race, timing, *_):
    candidate = timing.candidate
    ranks = [at for at, x in enumerate(favoured) if x in (candidate.name, candidate.strategy)]
    timing.warm_up = 0.01 * 1.5 ** min(ranks, default=len(favoured) + 1 + candidate.is_plain)
    return Sample(timing.warm_up)


def write(cache_dir):
    Race._sample = made_up_sample
    autolayout.configure(cache_dir=cache_dir, mode="tune", effort="full")
    torch.manual_seed(1)
    torch.save(autolayout.dispatch(Cnn().eval()), HERE / SAVED)
    winners = {}
    for name in CALLS:
        call = fresh(name)
        favoured[:] = call.favoured
        outputs(call.fast, call.args)
        with torch.set_grad_enabled(call.args[0].requires_grad):
            report = autolayout.explain(call.fast, *call.args)
        print(report)
        winners[name] = report.winner
    (HERE / "winners.json").write_text(json.dumps(winners, indent=1) + "\n")
    autolayout.export_plans(HERE / "bundle.json")
    shutil.copyfile(f"{cache_dir}/autolayout-store/cache.db", HERE / "cache.db")


if __name__ == "__main__":
    if (HERE / "bundle.json").exists():
        raise SystemExit("These files stand for the ones that users have. Leave them as they are.")
    machine.pretend()
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
