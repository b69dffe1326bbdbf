"""Parses the command line. It imports no torch, which may be the very thing that is broken."""

import io
import sys
from typing import BinaryIO

import click

from anyreduce._cli.run import run
from anyreduce._errors import AnyReduceError
from anyreduce._intercept import enabling
from anyreduce._intercept.site._anyreduce_hook import DISABLE_VARIABLE, is_disabled
from anyreduce._options import parse_rank_count


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="anyreduce")
def anyreduce() -> None:
    """Train on the GPUs you have, over a backend that really works on this machine."""


@anyreduce.command()
@click.option("--json", "as_json", is_flag=True, help="Write a report for a bug tracker.")
@click.option(
    "--replay",
    type=click.File("rb"),
    metavar="FILE",
    help="Diagnose a saved report, and not this machine.",
)
def doctor(as_json: bool, replay: BinaryIO | None) -> None:
    """Find out which GPUs and backends work, and why not.

    Exits 0 if every visible GPU can be used, or there is none.
    """
    from anyreduce._cli.doctor import collect, document, text
    from anyreduce._cli.doctor.diagnosis import diagnose

    if replay:
        findings = document.load(replay.read(document.LONGEST + 1))
    else:
        findings = collect.collect_findings()
    diagnosis = diagnose(findings)
    click.echo((document.dump if as_json else text.render)(findings, diagnosis))
    sys.exit(bool(diagnosis.problems))


@anyreduce.command()
@click.option("--json", "as_json", is_flag=True, help="Write a report for a bug tracker.")
@click.argument("frameworks", nargs=-1, metavar="[FRAMEWORK]...")
def test(as_json: bool, frameworks: tuple[str, ...]) -> None:
    """Train a small model on this machine's devices, and check the weights.

    FRAMEWORK is pytorch, comm-hook, fsdp, split, lightning or rllib. By default, each that can run
    is checked. Exits 0 if the weights always match one process's, and each rank keeps to one GPU.
    """
    from anyreduce._cli.verify import results, runner

    found = runner.verify(frameworks)
    click.echo((results.dump if as_json else results.render)(found))
    sys.exit(not found.passed)


@anyreduce.command()
@click.option("-n", "ranks", default="auto", metavar="N", help="By default, one rank for each GPU.")
@click.option("--device", default="auto", help='As for anyreduce.init(), such as "cpu".')
@click.option("--json", "as_json", is_flag=True, help="Write the results as JSON.")
def bench(ranks: str, device: str, as_json: bool) -> None:
    """Find out whether a second GPU helps, and which setting is fastest.

    Exits 0 unless a value came out wrong, or no setting works.
    """
    from anyreduce._cli.bench import measuring, report
    from anyreduce._cli.bench.recommendation import recommend

    results = measuring.measure(parse_rank_count("-n", ranks), device)
    recommendation = recommend(results)
    click.echo((report.dump if as_json else report.render)(results, recommendation))
    sys.exit(recommendation is None or results.wrong_values > 0)


anyreduce.add_command(run)


@anyreduce.command()
def enable() -> None:
    """Serve every Python of this environment from now on, as `run` serves one command."""
    file = enabling.enable()
    click.echo(
        f"Enabled for {sys.prefix}, by {file.name} in {file.parent}.\n"
        "Restart any kernel or GUI that is running. `anyreduce disable` undoes this, and "
        f"{DISABLE_VARIABLE}=1 switches it off for one command."
    )
    if is_disabled():
        click.echo(f"{DISABLE_VARIABLE} is set here, so unset it first.")


@anyreduce.command()
def disable() -> None:
    """Undo `enable`."""
    click.echo(f"{'Disabled' if enabling.disable() else 'It was not enabled'} for {sys.prefix}.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cmd.exe's code page lacks most letters.
    try:
        # On Windows, click would expand * and %NAME% in a script's arguments.
        anyreduce.main(prog_name="anyreduce", windows_expand_args=False)
    except AnyReduceError as error:
        click.echo(f"{type(error).__name__}: {error}", err=True)
        sys.exit(2)
