"""Tables, progress and JSON. Whatever came from a file prints as plain text."""

import contextlib
import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import click

from autolayout.files.json_text import printable
from autolayout.units import format_bytes, format_seconds

_PIPE_WIDTH = 1000  # Output that goes to `grep` keeps each row on one line.
_MAX_DRAWN_ROWS = 500  # Past this, laying out a table takes seconds.


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def say(text: object, *, err: bool = False) -> None:
    # A console's encoding may lack characters of a name; that is no reason to fail.
    stream = sys.stderr if err else sys.stdout
    click.echo(_encodable(printable(text), getattr(stream, "encoding", None)), err=err)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> None:
    """A table, with the columns named in `right` aligned that way."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console = Console(markup=False, emoji=False, highlight=False)
    cells = [[_encodable(printable(cell), console.encoding) for cell in row] for row in rows]
    if len(cells) > _MAX_DRAWN_ROWS:
        widths = [min(max(map(len, column)), 60) for column in zip(header, *cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *cells))
        click.echo("\n".join(lines))
        return
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    columns = [
        Column(name, justify="right" if name in right else "left", overflow="fold")
        for name in header
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in cells:
        table.add_row(*map(Text, row))
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def print_candidates(rows: Iterable[dict[str, Any]]) -> None:
    """The rows of a report."""
    print_table(
        ("candidate", "status", "time", "peak", "copied", "reason"),
        (
            (
                row["candidate"],
                row["status"],
                seconds(row["seconds"]),
                nbytes(row["peak_bytes"]),
                nbytes(row["copied_bytes"]),
                row["reason"],
            )
            for row in rows
        ),
        right=("time", "peak", "copied"),
    )


@contextlib.contextmanager
def progress(total: int, prefix: str = "") -> Iterator[Callable[[str], None]]:
    """Yield a function to call as each step starts. A log gets lines, a terminal a bar."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    steps = iter(range(total))
    if prefix or not console.is_terminal:
        yield lambda name: say(f"{prefix}[{next(steps) + 1}/{total}] {name}", err=True)
        return
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    # A thread that redraws would disturb the timings.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda name: bar.update(
            task, description=printable(name), completed=next(steps), refresh=True
        )


def seconds(value: float | None) -> str:
    return "-" if value is None else format_seconds(value)


def nbytes(value: int | None) -> str:
    return "-" if value is None else format_bytes(value)


def gain(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _encodable(text: str, encoding: str | None) -> str:
    encoding = encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("µs", "us")
    return text.encode(encoding, "backslashreplace").decode(encoding)
