"""What `explain` returns."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from autolayout.engine.plan import Cause, Decision, Source, Trial
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.errors import printable
from autolayout.units import format_bytes, format_seconds

COLUMNS = ("candidate", "status", "time", "peak", "copied", "reason")

_SHOWN_STEPS = 40
# Details with a line for each entry.
_LISTED = ("operators", "layers", "graph breaks", "weights passed over")


@dataclass(frozen=True, repr=False)
class Report:
    """How a call was made, and why. It prints as a table.

    Attributes:
        winner: The name of the strategy that ran.
        source: `"tuned"`, `"cache"` or `"untuned"`.
        reason: Why that strategy.
        spec: The key of the call.
        details: Further facts for people to read, such as the steps or the split.
    """

    winner: str
    source: str
    reason: str
    spec: ArgumentSpec
    details: dict[str, Any] = field(default_factory=dict)
    _trials: tuple[Trial, ...] = ()
    cause: Cause | None = None  # For our own code, which does not read `reason`.

    @classmethod
    def of(cls, spec: ArgumentSpec, source: Source, decision: Decision) -> "Report":
        winner, trials = decision.choice.strategy, decision.all_trials()
        details = (
            {"provisional": [c.text for c in decision.conditions]} if decision.conditions else {}
        )
        return cls(winner, str(source), decision.why, spec, details, trials, decision.cause)

    def rows(self) -> list[dict[str, Any]]:
        """A dict per candidate, ready for `pandas.DataFrame`."""
        return [
            {
                "candidate": trial.name,
                "strategy": trial.strategy,
                "status": str(trial.status),
                "seconds": trial.seconds,
                "peak_bytes": trial.peak_bytes,
                "copied_bytes": trial.copied_bytes,
                "reason": str(trial.reason),
            }
            for trial in self._trials
        ]

    def __repr__(self) -> str:
        lines = [f"{self.spec.name}: {self.winner} ({self.source}): {self.reason}"]
        lines += ["  " + line for line in aligned([COLUMNS, *candidate_cells(self)])]
        for name, value in self.details.items():
            first, *rest = detail_lines(name, value)
            lines += [f"  {name}: {first}".rstrip(), *(f"    {line}" for line in rest)]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        """The table, for notebooks."""
        title = f"{self.spec.name}: {self.winner} ({self.source}): {self.reason}"
        rows = [_html_row("th", COLUMNS), *(_html_row("td", x) for x in candidate_cells(self))]
        for name, value in self.details.items():
            text = "<br>".join(map(_escaped, filter(None, detail_lines(name, value))))
            cell = f'<td colspan="{len(COLUMNS) - 1}" style="text-align: left">{text}</td>'
            rows.append(f"<tr><th>{_escaped(name)}</th>{cell}</tr>")
        caption = f"<caption>{_escaped(title)}</caption>"
        # Without these classes, a notebook would typeset what stands between dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{"".join(rows)}</table>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_escaped(cell)}</{tag}>' for cell in cells)}</tr>"


def detail_lines(name: str, value: Any) -> list[str]:
    """The first stands beside the name."""
    return ["", *map(str, value)] if name in _LISTED else [show_detail(name, value)]


def candidate_cells(report: Report) -> list[list[str]]:
    """A report's rows as text, under `COLUMNS`."""
    names = ("candidate", "status", "seconds", "peak_bytes", "copied_bytes", "reason")
    return [[show_detail(name, row[name]) for name in names] for row in report.rows()]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as lines."""
    widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def show_detail(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name.endswith("bytes"):
        return format_bytes(value)
    if name.endswith("seconds"):
        return format_seconds(value)
    if name == "path" and len(value) > _SHOWN_STEPS:
        return f"{len(value)} steps"
    return "; ".join(map(str, value)) if isinstance(value, list) else str(value)
