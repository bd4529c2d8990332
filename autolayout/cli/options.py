"""What the commands share: options, settings, and errors without a traceback."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

from autolayout import settings
from autolayout.errors import AutolayoutWarning, printable

Command = Callable[..., None]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
cache_dir = click.option(
    "--cache-dir", metavar="FOLDER", help="The cache folder. [env: AUTOLAYOUT_CACHE_DIR]"
)
export = click.option(
    "--export", "destination", metavar="DEST", help="Then merge all plans into this bundle."
)
retune = click.option("--retune", is_flag=True, help="Tune again what already has a plan.")
threads = click.option(
    "--threads", type=click.IntRange(1, 4096), metavar="N", help="The thread count to tune for."
)


def effort(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--effort",
        type=click.Choice(settings.EFFORTS, case_sensitive=False),
        default=default,
        envvar="AUTOLAYOUT_EFFORT",
        show_default=True,
        show_envvar=True,
        help="How long to search.",
    )


class WrongInput(click.ClickException):
    """An argument, a variable or a file is wrong, and nothing was done."""

    exit_code = 2


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Show errors and warnings that the user can act on as one line each."""
    with warnings.catch_warnings():
        default = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
            if issubclass(category, AutolayoutWarning):
                click.echo(f"Warning: {printable(message)}", err=True)
            else:
                default(message, category, *rest, **more)

        warnings.showwarning = show
        warnings.simplefilter("always", AutolayoutWarning)
        try:
            yield
        except BrokenPipeError:
            raise  # Click ends quietly when the reader of a pipe has had enough.
        except ValueError as error:
            raise WrongInput(printable(error)) from None
        except (OSError, MemoryError) as error:
            raise click.ClickException(printable(error) or "out of memory") from None


def standard(command: Command) -> Command:
    """Give a command `--cache-dir`, `--json` and plain errors."""

    @functools.wraps(command)
    def wrapper(*, cache_dir: str | None, **arguments: Any) -> None:
        with plain_errors():
            settings.configure(cache_dir=cache_dir or None)
            command(**arguments)

    return cache_dir(as_json(wrapper))


def tuning_mode(again: bool) -> str:
    """A command that is there to tune does so also where the variables say `frozen`."""
    return "retune" if again or settings.current().mode == "retune" else "tune"


def check_destination(destination: str | None) -> str | None:
    """Find out before hours of tuning that an export would be refused."""
    if destination is None:
        return None
    from autolayout.engine.store.bundles import merging
    from autolayout.support.files import locations

    location = merging.bundle_location(locations.absolute(destination))
    merging.existing_bundle(location)
    return location


def export_to(location: str) -> Any:
    """Export, with the exit code of failed work rather than that of a wrong argument."""
    from autolayout.engine.store.sharing import export_plans

    try:
        return export_plans(location)
    except ValueError as error:
        raise click.ClickException(printable(error)) from None


def require_saved() -> None:
    """Fail if plans would end with this process."""
    from autolayout.engine.store.access import open_store

    store = open_store(settings.current())
    store.local.save_the_rest()
    if store.shared is not None:
        store.shared.push(now=True)
    if store.local.unsaved:
        raise click.ClickException(f"the plans were not stored: {store.local.fault}")
    if store.shared is not None and store.shared.unsent:
        raise click.ClickException("the plans were stored on this node only")
