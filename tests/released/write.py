"""Wrote the files of this folder, with commit b33c7e4 on the path. Never run it again."""

import json
import shutil
import tempfile

import machine
import torch
from released_calls import CALLS, HERE, SAVED, network
from serve import finish, fresh

import autolayout


def write(cache_dir):
    autolayout.configure(cache_dir=cache_dir, mode="tune", effort="normal")
    for name, options in SAVED.items():
        torch.manual_seed(1)
        torch.save(autolayout.dispatch(network(), **options), HERE / name)
    winners = {}
    for name in CALLS:
        call, before = fresh(name), autolayout.stats().tuned
        with call.context():
            result, winner = call.run(), call.explain().winner
        finish(call, result)
        winners[name] = {"winner": winner, "plans": autolayout.stats().tuned - before}
    (HERE / "winners.json").write_text(json.dumps(winners, indent=1) + "\n")
    autolayout.export_plans(HERE / "bundle.json")
    shutil.copyfile(f"{cache_dir}/autolayout-store/cache.db", HERE / "cache.db")


if __name__ == "__main__":
    if (HERE / "bundle.json").exists():
        raise SystemExit("These files stand for the ones that users have. Leave them as they are.")
    machine.pretend()
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
