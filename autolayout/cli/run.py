"""`autolayout run`."""

import contextlib
import json
import os
import runpy
import sys
from dataclasses import asdict

import click

import autolayout
from autolayout import settings
from autolayout.cli import options, output


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
@click.option("--patch", is_flag=True, help="Tune the script's torch.einsum calls too.")
@click.option("--operators", is_flag=True, help="As --patch, and tune its operators too.")
@click.option("--numpy", is_flag=True, help="As --patch, and tune numpy.einsum too.")
@options.export
@options.effort("normal")
@options.retune
@options.cache_dir
@options.as_json
def run(
    script: str,
    arguments: tuple[str, ...],
    patch: bool,
    operators: bool,
    numpy: bool,
    destination: str | None,
    effort: str,
    retune: bool,
    cache_dir: str | None,
    as_json: bool,
) -> None:
    """Run a script, and tune what it calls.

    `python SCRIPT` then finds the plans. Options go before SCRIPT; what follows it is the
    script's. The exit code is the script's, and nothing is exported if that is not 0.
    """
    with options.plain_errors():
        location = options.check_destination(destination)
        # As variables, the settings reach the script's child processes, and yield to `configure`.
        os.environ.update(AUTOLAYOUT_MODE=options.tuning_mode(retune), AUTOLAYOUT_EFFORT=effort)
        if cache_dir:
            os.environ["AUTOLAYOUT_CACHE_DIR"] = os.path.abspath(os.path.expanduser(cache_dir))
        settings.configure()
    process = os.getpid()
    patch |= operators or numpy
    with autolayout.patch(operators=operators, numpy=numpy) if patch else contextlib.nullcontext():
        code = run_script(os.path.abspath(script), arguments)
    if os.getpid() != process:  # A child that the script forked has reached the script's end.
        raise SystemExit(code)
    with options.plain_errors():
        _conclude(code, location, patch, as_json)


def run_script(path: str, arguments: tuple[str, ...]) -> int:
    """Run it as `python SCRIPT` would, so that its functions have the same names."""
    sys.argv = [path, *arguments]
    sys.path[:1] = [os.path.dirname(os.path.realpath(path))]
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _conclude(code: int, location: str | None, patch: bool, as_json: bool) -> None:
    stats = autolayout.stats()
    exported = options.export_to(location) if location and code == 0 else None
    if as_json:
        summary = {
            "exit_code": code,
            **vars(stats),
            "misses": [{"function": miss.function, "reason": miss.reason} for miss in stats.misses],
            "export": exported and asdict(exported),
        }
        click.echo(json.dumps(summary))
    else:
        lines = [
            f"{stats.tuned} tuned in {output.seconds(stats.tuning_seconds)}, "
            f"{stats.loaded} already had a plan, {stats.untuned} untuned",
            *dict.fromkeys(f"{miss.function} is untuned: {miss.reason}" for miss in stats.misses),
        ]
        if stats.operators:
            lines.append(f"{stats.operators} calls of operators have a plan")
        if stats.left_alone:
            lines.append(f"{stats.left_alone} left alone; `autolayout cache show` says why")
        if not (stats.tuned or stats.loaded or stats.untuned or patch or code):
            lines.append("this process made no call to tune; try --patch or --operators")
        if location:
            lines.append(str(exported or "the script failed, so nothing was exported"))
        for line in lines:
            output.say(f"autolayout: {line}", err=True)
    if code:
        raise SystemExit(code)
    if exported is None:
        options.require_saved()
