"""`autolayout cache`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from autolayout import settings
from autolayout.cli import kernels, options, output, plans
from autolayout.engine.plan import Source
from autolayout.engine.report import Report
from autolayout.units import format_bytes, parse_limit

if TYPE_CHECKING:
    from autolayout.engine.store.access import Store
    from autolayout.engine.store.records import Entry

_MAX_LISTED_REFUSALS = 20

_bundle = click.option(
    "--bundle", metavar="SOURCE", help="Look in this bundle instead of the store."
)
_kernels = click.option(
    "--kernels", "of_kernels", is_flag=True, help="The kernel folder instead of the store."
)


@click.group()
def cache() -> None:
    """Inspect, share and remove stored plans and built kernels."""


@cache.command("list")
@click.argument("pattern", required=False)
@_bundle
@options.standard
def list_plans(pattern: str | None, bundle: str | None, as_json: bool) -> None:
    """List the plans: all, or those whose id or name has PATTERN."""
    entries = plans.matching(_entries(bundle), pattern)
    if as_json:
        output.print_json([plans.overview(entry) for entry in entries])
    elif entries:
        plans.print_overview(entries)
    else:
        output.say("No plan matches." if pattern else "There are no plans.")


@cache.command()
@click.argument("pattern")
@_bundle
@options.standard
def show(pattern: str, bundle: str | None, as_json: bool) -> None:
    """Show the spec and candidates of the plans whose id or name has PATTERN."""
    entries = plans.matching(_entries(bundle), pattern)
    if not entries:
        raise click.ClickException(f"no plan matches {pattern!r}; see `autolayout cache list`")
    if as_json:
        output.print_json([json.loads(entry.text) for entry in entries])
        return
    for entry in entries:
        decision = entry.plan().decision
        output.say(f"{entry.spec.name}: {decision.choice.strategy}: {decision.why}")
        facts = {"id": plans.plan_id(entry), "effort": entry.effort, "created": entry.created}
        if decision.conditions:
            facts["provisional"] = "; ".join(condition.text for condition in decision.conditions)
        output.print_table(("field", "value"), {**facts, **entry.spec.as_dict()}.items())
        output.say("")
        output.print_candidates(Report.of(entry.spec, Source.CACHE, decision))
        output.say(f"recipe: {json.dumps(decision.choice.recipe)}")
        output.say("")


@cache.command()
@click.argument("destination", metavar="DEST")
@options.standard
def export(destination: str, as_json: bool) -> None:
    """Merge all plans into a bundle, at a path or a URL."""
    options.check_destination(destination)
    _readable_store()
    exported = options.export_to(destination)
    output.answer(as_json, asdict(exported), exported)


@cache.command("import")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--strict", is_flag=True, help="Import nothing if anything would be refused.")
@options.standard
def import_bundles(sources: tuple[str, ...], strict: bool, as_json: bool) -> None:
    """Merge bundles into the store: files, folders or URLs."""
    from autolayout.engine.store.sharing import read_plans, take_plans

    parts = [read_plans(source) for source in sources]
    entries = [entry for found, _ in parts for entry in found]
    refused = [refusal for _, found in parts for refusal in found]
    failed = bool(refused) and (strict or not entries)
    imported = take_plans([] if failed else entries, refused)
    output.answer(as_json, asdict(imported), imported)
    if not as_json:
        for refusal in refused[:_MAX_LISTED_REFUSALS]:
            output.say(f"Refused: {refusal}", err=True)
        if len(refused) > _MAX_LISTED_REFUSALS:
            output.say("--json lists every refusal.", err=True)
    if failed:
        raise click.ClickException("nothing was imported")
    options.require_saved()


@cache.command()
@options.standard
def build(as_json: bool) -> None:
    """Build the kernels of the store's and the bundles' plans, into the kernel folder.

    A machine that has this folder then needs no compiler for einsum.
    """
    built = kernels.build(_readable_store().entries())
    folder = str(kernels.folder().path)
    found = f"{built.plans:,} plans have {built.kernels:,} kernels in {folder}"
    text = f"{found}; {built.built:,} were built now."
    output.answer(as_json, {**asdict(built), "folder": folder}, text)
    if built.inductor_plans and not as_json:
        output.say(f"{built.inductor_plans:,} dispatch plans need Inductor's cache instead.")
    for failure in built.failed[:_MAX_LISTED_REFUSALS]:
        output.say(f"Warning: skipped the plan of {failure}", err=True)


@cache.command()
@click.argument("pattern", required=False)
@click.option(
    "--older-than", type=click.FloatRange(0, 36500), metavar="DAYS", help="Tuned that long ago."
)
@click.option("--other-torch", is_flag=True, help="For another minor version of torch.")
@click.option("--other-machines", is_flag=True, help="For another CPU or accelerator.")
@click.option("--max-size", metavar="SIZE", help='Then the oldest, down to a size such as "20MB".')
@click.option("--dry-run", is_flag=True, help="Only count.")
@_kernels
@options.standard
def prune(
    pattern: str | None,
    older_than: float | None,
    other_torch: bool,
    other_machines: bool,
    max_size: str | None,
    dry_run: bool,
    of_kernels: bool,
    as_json: bool,
) -> None:
    """Remove damaged plans, and those that meet all the conditions given.

    With --kernels, remove damaged kernels, and those last used that long ago or beyond that size.
    """
    from autolayout.engine.store import maintenance

    selection = plans.Selection(pattern, older_than, other_torch, other_machines, _size(max_size))
    if not of_kernels:
        pruned = maintenance.prune(_store(), selection.select, dry_run)
    elif pattern or other_torch or other_machines:
        raise ValueError("--kernels goes with --older-than and --max-size only")
    else:
        pruned = maintenance.Pruned(*kernels.prune(older_than, selection.max_bytes, dry_run))
    removed = f"{'Would remove' if dry_run else 'Removed'} {pruned.removed:,} by the conditions"
    text = f"{removed} and {pruned.damaged:,} damaged; {pruned.kept:,} left."
    output.answer(as_json, {**asdict(pruned), "dry_run": dry_run}, text)


@cache.command()
@_kernels
@options.standard
def clear(of_kernels: bool, as_json: bool) -> None:
    """Delete the store's own files, and nothing else in the cache folder."""
    from autolayout.engine.store import maintenance

    freed = kernels.clear() if of_kernels else maintenance.clear(_store())
    text = f"Cleared the {'kernels' if of_kernels else 'store'}: {format_bytes(freed)} freed."
    output.answer(as_json, {"freed_bytes": freed}, text)


@cache.command()
@_kernels
@options.standard
def path(of_kernels: bool, as_json: bool) -> None:
    """Print the cache folder. With --json, also where the database is."""
    from autolayout.engine.store.local import database
    from autolayout.support.files.folders import locate

    folders = locate(settings.current().cache_dir)
    places = {
        "kernels": str(kernels.folder().path),
        "cache_dir": str(folders.root),
        "database": str(folders.database / database.NAME),
        "shared_bundle": folders.shared_bundle and str(folders.shared_bundle),
    }
    output.answer(as_json, places, places["kernels" if of_kernels else "cache_dir"])


def _store() -> "Store":
    from autolayout.engine.store.access import open_store

    return open_store(settings.current())


def _readable_store() -> "Store":
    """A store that cannot be read must not pass for an empty one."""
    store = _store()
    if not store.is_readable():
        fault = f"{store.local.fault}; if it is damaged, `autolayout cache prune` rebuilds it"
        raise click.ClickException(f"the plan store cannot be read: {fault}")
    return store


def _entries(bundle: str | None) -> "list[Entry]":
    if bundle is None:
        return _readable_store().entries()
    from autolayout.engine.store.sharing import read_plans

    entries, refused = read_plans(bundle)
    for refusal in refused[:_MAX_LISTED_REFUSALS]:
        output.say(f"Refused: {refusal}", err=True)
    return entries


def _size(text: str | None) -> int | None:
    if text is None:
        return None
    try:
        size = 0 if text.strip() == "0" else parse_limit(text).nbytes
    except ValueError:
        size = None
    if size is None:
        raise ValueError(f'--max-size must be a size such as "20MB", not {text!r}')
    return size
