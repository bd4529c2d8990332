"""`autolayout tune`."""

import statistics
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from autolayout import settings
from autolayout.cli import options, output

if TYPE_CHECKING:
    from autolayout.cli.workload.running import CaseResult


@click.command()
@click.argument("workload")
@options.export
@options.effort("full")
@options.retune
@options.threads
@click.option("--check", is_flag=True, help="Only read the workload, and print its cases.")
@options.standard
def tune(
    workload: str,
    destination: str | None,
    effort: str,
    retune: bool,
    threads: int | None,
    check: bool,
    as_json: bool,
) -> None:
    """Tune the einsum cases of a JSON file.

    Each plan is stored as it is found, so a second run resumes where the first one stopped.
    Under torchrun the ranks split the cases.
    """
    from autolayout.cli.workload.case import read_workload

    cases = read_workload(workload)
    if check:
        if as_json:
            output.print_json([case.model_dump(exclude_defaults=True) for case in cases])
        else:
            rows = ((case.name, case.equation, case.dtype, case.shapes) for case in cases)
            output.print_table(("case", "equation", "dtype", "shapes"), rows)
        return
    location = options.check_destination(destination)
    settings.configure(mode=options.tuning_mode(retune), effort=effort)

    import torch

    from autolayout.cli.ranks import joined_ranks
    from autolayout.cli.workload.running import tune_case

    if threads is not None:
        torch.set_num_threads(threads)
    with joined_ranks() as ranks:
        share = ranks.share(list(enumerate(cases, 1)))
        prefix = f"rank {ranks.rank} " if ranks.size > 1 else ""
        results = [tune_case(*x) for x in output.with_progress(share, lambda x: x[1].name, prefix)]
        results = sorted(ranks.merge(results), key=lambda result: result.number)
    # The first rank speaks for all: torchrun would kill it, mid-export, if another one failed.
    if ranks.rank == 0:
        _conclude(results, location, torch.get_num_threads(), as_json)


def _conclude(
    results: "list[CaseResult]", location: str | None, threads: int, as_json: bool
) -> None:
    counts = Counter(result.source for result in results)
    gains = [result.gain for result in results if result.gain]
    mean = statistics.geometric_mean(gains) if gains else None
    if not as_json:
        _print_results(results)
        output.say(
            f"{counts['tuned']} tuned, {counts['cache']} already had a plan, "
            f"{counts['untuned']} need none, {counts['failed']} failed; "
            f"geometric mean gain {output.gain(mean)}; threads: {threads}"
        )
    exported = None
    try:
        exported = None if location is None else options.export_to(location)
    finally:
        if as_json:
            output.print_json(
                {
                    "cases": [asdict(result) for result in results],
                    **{source: counts[source] for source in ("tuned", "untuned", "failed")},
                    "loaded": counts["cache"],
                    "gain": mean,
                    "threads": threads,
                    "export": exported and asdict(exported),
                }
            )
    if exported is None:
        options.require_saved()
    elif not as_json:
        output.say(exported)
    failed = [result for result in results if result.source == "failed"]
    for result in failed:
        output.say(f"Error: case {result.number} ({result.name}): {result.reason}", err=True)
    if failed:
        raise SystemExit(1)


def _print_results(results: "list[CaseResult]") -> None:
    output.print_table(
        ("case", "source", "winner", "plain", "tuned", "gain", "note"),
        (
            (
                result.name,
                result.source,
                result.winner or "-",
                output.seconds(result.plain_seconds),
                output.seconds(result.winner_seconds),
                output.gain(result.gain),
                "" if result.gain else result.reason,
            )
            for result in results
        ),
        right=("plain", "tuned", "gain"),
    )
