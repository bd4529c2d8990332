"""Tables, progress and JSON. Whatever came from a file prints as plain text."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import click

from autolayout.engine.report import COLUMNS, Report, aligned, candidate_cells
from autolayout.errors import printable
from autolayout.support.progress import ProgressBar, on_terminal
from autolayout.units import format_seconds

Item = TypeVar("Item")

_PIPE_WIDTH = 1000  # Output that goes to `grep` keeps each row on one line.
_MAX_DRAWN_ROWS = 500  # Past this, laying out a table takes seconds.


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def say(text: object, *, err: bool = False) -> None:
    # A console's encoding may lack characters of a name; that is no reason to fail.
    stream = sys.stderr if err else sys.stdout
    click.echo(_encodable(printable(text), getattr(stream, "encoding", None)), err=err)


def answer(as_json: bool, value: Any, text: object) -> None:
    """A command's outcome: `value` for scripts, or `text` for people."""
    if as_json:
        print_json(value)
    else:
        say(text)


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
        click.echo("\n".join(aligned([header, *cells])))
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


def print_candidates(report: Report) -> None:
    print_table(COLUMNS, candidate_cells(report), right=("time", "peak", "copied"))


def with_progress(
    items: Sequence[Item], name: Callable[[Item], str], prefix: str
) -> Iterator[Item]:
    """Yield each item as its turn comes. A terminal gets a bar, and a log gets lines."""
    with ProgressBar("") as bar:
        for done, item in enumerate(items):
            if prefix or not on_terminal():
                say(f"{prefix}[{done + 1}/{len(items)}] {name(item)}", err=True)
            else:
                bar.update(done, len(items), f"[{done + 1}/{len(items)}] {name(item)}")
            yield item


def seconds(value: float | None) -> str:
    return "-" if value is None else format_seconds(value)


def gain(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _encodable(text: str, encoding: str | None) -> str:
    encoding = encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("µs", "us")
    return text.encode(encoding, "backslashreplace").decode(encoding)
