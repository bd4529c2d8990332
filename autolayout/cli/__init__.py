"""The command line. Commands import torch as they run, so that `--help` answers at once."""

import click

from autolayout.cli.cache import cache
from autolayout.cli.explain import explain
from autolayout.cli.profile import profile
from autolayout.cli.run import run
from autolayout.cli.tune import tune


@click.group(
    commands=[profile, tune, run, explain, cache],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done; 1 the work failed, or part of it; 2 a wrong argument or file.",
)
@click.version_option(package_name="torch-autolayout", prog_name="autolayout")
def main() -> None:
    """Tune PyTorch calls ahead of time, and inspect and share the plans."""
