"""`autolayout explain`."""

import json
from typing import TYPE_CHECKING, Any

import click

from autolayout import settings
from autolayout.cli import options, output
from autolayout.engine.report import Report, show_detail
from autolayout.errors import PlanMissError, printable, summary

if TYPE_CHECKING:
    from autolayout.cli.workload.case import Case


@click.command()
@click.argument("equation")
@click.argument("shapes", nargs=-1, required=True, metavar="SHAPE...")
@click.option("--dtype", default="float32", show_default=True, help="Of all operands.")
@click.option("--device", default="cpu", show_default=True, help="Where the operands are.")
@click.option("--compute-device", metavar="DEVICE", help="Where to compute, if not there.")
@click.option("--memory-limit", metavar="LIMIT", help='Such as "2GiB", "80%" or "none".')
@click.option(
    "--strides", multiple=True, metavar="STRIDES", help='Once per operand: "1,64", or "-".'
)
@click.option("--plan-only", is_flag=True, help="Allocate and time nothing.")
@options.effort("normal")
@options.threads
@options.standard
def explain(
    equation: str,
    shapes: tuple[str, ...],
    strides: tuple[str, ...],
    plan_only: bool,
    effort: str,
    as_json: bool,
    **fields: Any,
) -> None:
    """Show how an einsum is computed, and why.

    A SHAPE is 64x32 or 64,32, or "scalar". Quote the equation, since a shell takes > for itself:

    \b
      autolayout explain "bij,bjk->bik" 8x64x32 8x32x16
    """
    from pydantic import ValidationError

    from autolayout.cli.workload.case import Case
    from autolayout.support.files.faults import first_fault

    fields["strides"] = [None if each == "-" else each for each in strides] or None
    try:
        case = Case.model_validate({"equation": equation, "shapes": list(shapes), **fields})
    except ValidationError as error:
        raise options.WrongInput(first_fault(error)) from None
    settings.configure(effort=effort)
    try:
        report = _report(case, plan_only)
    except RuntimeError as error:
        known = isinstance(error, PlanMissError | MemoryError)
        raise click.ClickException(printable(error if known else summary(error))) from None
    if as_json:
        output.print_json(
            {
                "equation": equation,
                "winner": report.winner,
                "source": report.source,
                "reason": report.reason,
                "spec": report.spec.as_dict(),
                "details": json.loads(json.dumps(report.details, default=str)),
                "candidates": report.rows(),
            }
        )
        return
    output.say(f"{equation}: {report.winner} ({report.source}): {report.reason}")
    output.print_candidates(report)
    for name, value in report.details.items():
        output.say(f"{name}: {show_detail(name, value)}")


def _report(case: "Case", plan_only: bool) -> Report:
    import autolayout
    from autolayout.cli.workload import running

    with running.threads_of(case):
        if not plan_only:
            return running.explain_case(case)
        # Planning needs no such device, and meta tensors stand for operands on the host.
        keywords = running.call_options(case.model_copy(update={"compute_device": None}))
        keywords["device"] = case.compute_device or case.device
        return autolayout.explain(case.equation, *running.meta_operands(case), **keywords)
