"""Tells the user why a call has no plan."""

from collections import Counter
from collections.abc import Sequence

from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.statistics import Miss
from autolayout.errors import warn_once
from autolayout.support.tables import BoundedTable

# The function hashes met in this process: a plan for one of them is not a stale one.
_sources_met: BoundedTable[bool] = BoundedTable(20_000)


def note_source(spec: ArgumentSpec) -> None:
    _sources_met.remember(spec.source, True)


def warn_if_stale(
    spec: ArgumentSpec, stored: Sequence[ArgumentSpec], place: str | None, outcome: str
) -> None:
    """Say why a call that once had a plan has none: a new torch, or an edit."""
    if all((x.machine.torch, x.source) == (spec.machine.torch, spec.source) for x in stored):
        return
    nearby = list(map(spec.differences, stored))
    if {} in nearby:
        return
    start = f"the stored plan of {spec.name}"
    for changed in nearby:
        if changed.keys() == {"machine.torch"}:
            ours, theirs = changed["machine.torch"]
            cause = f"is for torch {theirs}, and this is torch {ours}"
            warn_once(("stale", place), f"{start} {cause}; the call {outcome}")
            return
    # Lambdas share a name, as do torch's own modules: there another source is no edit.
    if "<lambda>" in spec.target or spec.target.startswith("torch."):
        return
    older = [changed["source"][1] for changed in nearby if changed.keys() == {"source"}]
    is_new = all("source" in changed for changed in nearby)
    if older and is_new and not any(source in _sources_met for source in older):
        cause = "is for another version of its source, its helpers or its closure"
        warn_once(("stale", place, spec.target), f"{start} {cause}; the call {outcome}")


def capped(spec: ArgumentSpec, tuned: Sequence[ArgumentSpec], place: str | None) -> str:
    """Warn that a function has used up its tunings on these specs, and return that as a reason."""
    values = Counter(name for name, _ in {pair for x in tuned for pair in x.as_dict().items()})
    reason = f"it was tuned {len(tuned)} times, and {values.most_common(1)[0][0]} keeps changing"
    warn_once(("capped", place, spec.target), f"new specs of {spec.name} run untuned: {reason}")
    return reason


def describe(miss: Miss) -> str:
    """The message of a `PlanMissError`."""
    text = f"{miss.function}: {miss.reason}. "
    if not miss.differences:
        return text + "No usable plan is stored for it with any other spec either."
    fields = (
        f"{name} is {ours} here and {theirs} there"
        for name, (ours, theirs) in miss.differences.items()
    )
    return text + f"The nearest stored spec differs: {'; '.join(fields)}."
