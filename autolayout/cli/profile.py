"""`autolayout profile`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

import autolayout
from autolayout import settings
from autolayout.cli import options, output
from autolayout.cli.run import run_script
from autolayout.units import format_bytes

if TYPE_CHECKING:
    from autolayout.operators.profile import Row

_SHOWN = 30
_WORTH_SHARE = 0.02  # Of the operators' time.


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
@options.effort("normal")
@options.cache_dir
@options.as_json
def profile(
    script: str, arguments: tuple[str, ...], effort: str, cache_dir: str | None, as_json: bool
) -> None:
    """Show where a script could be faster.

    The script runs once, with torch's and NumPy's own functions. Each long operator or contraction
    is tuned on the side, and its plan is kept. Options go before SCRIPT. The exit code is the
    script's.
    """
    from autolayout.cli import observers
    from autolayout.operators import entry, interception
    from autolayout.operators.profile import Profile
    from autolayout.torch_api.cover import Cover

    with options.plain_errors():
        settings.configure(mode="tune", effort=effort, cache_dir=cache_dir)
    process, home, found = os.getpid(), os.getcwd(), Profile()
    entry.observers[None] = found
    interception.cover_everywhere(Cover(is_inner=False))
    try:
        with (
            _output_to_stderr() if as_json else contextlib.nullcontext(),
            observers.watching_numpy(found),
            observers.Chains(found),
        ):
            code = run_script(os.path.abspath(script), arguments)
    finally:
        interception.cover_everywhere(None)
        del entry.observers[None]
    if os.getpid() == process:  # Else a child that the script forked has reached its end.
        _report(found.rows(), home, code, as_json)
    if code or os.getpid() != process:
        raise SystemExit(code)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """That of C code and of child processes too, so that standard output is JSON alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _report(rows: "list[Row]", home: str, code: int, as_json: bool) -> None:
    seconds, saved = sum(x.seconds for x in rows), sum(x.saved_seconds for x in rows)
    savings = {x.add: sum(y.saved_seconds for y in rows if y.add == x.add) for x in rows}
    lines = [
        x
        for x in sorted(savings, key=savings.__getitem__)[::-1]
        if savings[x] > _WORTH_SHARE * seconds
    ]
    if as_json:
        totals = {"exit_code": code, "seconds": seconds, "saved_seconds": saved}
        listed = [{"location": f"{row.file}:{row.line}", **asdict(row)} for row in rows]
        output.print_json({**totals, "add": next(iter(lines), None), "rows": listed})
        return
    if not rows:
        output.say("The script called no operator that is long enough to tune.")
        return
    header = "line", "operator", "calls", "time", "layout", "hidden copies", "best", "would save"
    cells = [
        (
            f"{row.file.removeprefix(home + os.sep)}:{row.line}",
            row.operator,
            row.calls,
            output.seconds(row.seconds),
            row.layout,
            format_bytes(row.copied_bytes) if row.copied_bytes else "-",
            row.candidate,
            output.seconds(row.saved_seconds or None),
        )
        for row in rows[:_SHOWN]
    ]
    output.print_table(header, cells, right=("calls", "time", "hidden copies", "would save"))
    if len(rows) > _SHOWN:
        output.say(f"{len(rows) - _SHOWN} more rows; --json lists them all.")
    took = f"These operators took {output.seconds(seconds)}"
    if not lines:
        output.say(f"{took}, and no candidate is faster: there is no line to add.")
        return
    cost = output.seconds(autolayout.stats().tuning_seconds)
    output.say(f"{took}. Plans were found in {cost}, and would save {output.seconds(saved)}.")
    for line in lines:
        is_decorator = line.startswith("@")
        where = "above each elementwise function" if is_decorator else "at the top of the script"
        output.say(f"Add this line {where}:")
        output.say(f"    {line}")
