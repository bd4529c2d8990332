"""Plans and calls made by hand, and helpers that the store's and the command line's tests share."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from autolayout import AutolayoutWarning, errors, settings
from autolayout.engine import dispatcher, misses
from autolayout.engine.plan import NATIVE, Choice, Decision, Plan, Status, Trial
from autolayout.engine.spec.argument_spec import ArgumentSpec, Machine
from autolayout.engine.store import access
from autolayout.engine.store.bundles.format import bundle_bytes
from autolayout.engine.store.records import checksum, entry_of
from autolayout.errors import UnfitPlanError, UnknownNameError
from autolayout.support.tables import forget_bindings

ROOT = Path(__file__).parents[3]
MACHINE = Machine("Sample CPU", "AVX2", "", "2.13", 4)
LOWERED = Choice("lowered", {"steps": [{"block": 64, "share": 2.0}]})


def spec(number=0, name="ij,jk->ik", machine=MACHINE, **changes):
    fields = (("x.sizes", f"{number}x64"), ("x.dtype", "float32"))
    return ArgumentSpec("einsum", name, fields, replace(machine, **changes), name)


def plan(key=None, effort="normal", choice=LOWERED, reason="2.00x the plain call's speed"):
    trials = (
        Trial("native", "native", Status.LOST, 0.002, 4096),
        Trial("gemm", choice.strategy, Status.WON, 0.001, 2048, 0),
    )
    return Plan(key or spec(), effort, Decision(choice, reason, trials))


def write_bundle(path, plans):
    path.write_bytes(bundle_bytes(map(entry_of, plans)))
    return path


def resigned(record):
    """An edited record with a checksum that holds, as another release or a forger would write."""
    return {**record, "checksum": checksum(record)}


def store():
    return access.open_store(settings.current())


def restart():
    """Forget all that a new process would not know."""
    for cached in (access._open, access._on_disk):
        cached.cache_clear()
    access._sources.clear()
    dispatcher._memories.clear()
    misses._sources_met.clear()
    errors._warned.clear()
    forget_bindings()


def database_path():
    return store().local.database.path


def sql(statement, *values):
    with contextlib.closing(sqlite3.connect(database_path(), isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def edit_rows(edit):
    """Replace each stored record by what `edit` makes of it."""
    for number, text in sql("SELECT rowid, value FROM Cache"):
        sql(
            "UPDATE Cache SET value = ? WHERE rowid = ?", json.dumps(edit(json.loads(text))), number
        )


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(w.message) for w in caught if w.category is AutolayoutWarning]
    assert len(messages) == 1, messages
    assert text in messages[0]


def start_python(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in variables.items()}},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def python(*arguments, **variables):
    with start_python(*arguments, **variables) as process:
        try:
            out, err = process.communicate(timeout=240)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


@dataclass
class FakeCall:
    """A front end whose bound callable is the choice itself."""

    spec: ArgumentSpec = field(default_factory=spec)
    winner: Decision = field(default_factory=lambda: plan().decision)
    unfit: tuple = ()
    gone: tuple = ()
    unknown: tuple = ()
    obstacle: str | None = None
    is_inner = False
    max_tunings: int = 100
    names_compiled: bool = False
    costs: dict = field(default_factory=lambda: {"quick": 1.0, "normal": 1.0})
    tunings: list = field(default_factory=list)

    def timing_obstacle(self):
        return self.obstacle

    def is_gone(self, condition):
        return condition.kind in self.gone

    def default(self):
        return NATIVE

    def bind(self, choice):
        if choice.strategy in self.unfit + self.unknown:
            raise UnfitPlanError(f"{choice.strategy} cannot run here")
        return choice

    @property
    def may_compile(self):
        return self.names_compiled or settings.current().effort != "quick"

    def compiles(self, choice):
        return choice.strategy == "compiled"

    def read(self, choice):
        if choice.strategy in self.unknown:
            raise UnknownNameError(choice.strategy)

    def adapted(self, choice):
        return choice

    def tuning_seconds(self, effort, call_seconds, nearby):
        return self.costs[effort]

    def tune(self, effort, hints, nearby):
        self.tunings.append((effort, hints[0] if hints else None))
        return self.winner

    def resolve(self):
        return dispatcher.resolve(self, settings.current())
