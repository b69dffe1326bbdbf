"""Parses the command line. It imports no torch, which may be the very thing that is broken."""

import io
import sys
from pathlib import Path
from typing import BinaryIO

import click

from anyreduce._errors import AnyReduceError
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

    FRAMEWORK is pytorch, lightning or rllib. By default, each that is installed is checked.
    Exits 0 if the weights match one process's every time.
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
    sys.exit(recommendation is None or any(setting.wrong_values for setting in results.settings))


@anyreduce.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--nproc-per-node",
    "--nproc_per_node",
    "ranks",
    metavar="N",
    help='Start N ranks, or with "auto" one for each GPU.',
)
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(ranks: str | None, module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run a script unedited, even one that has "nccl" written into it.

    With -n, this stands in for torchrun. Without, SCRIPT runs once and may start ranks of its own.
    All that follows SCRIPT is passed to it.
    """
    from anyreduce._intercept.hooks import variables_to_install
    from anyreduce._launch.script import run_script

    if not (module or Path(script).exists()):
        raise click.UsageError(f"There is no file {script}. For a module, use -m.")
    count = None
    if ranks is not None and (count := parse_rank_count("-n", ranks)) is None:
        from anyreduce._devices.placement import one_rank_per_gpu

        count = one_rank_per_gpu()
    command = [*(["-m"] if module else []), script, *arguments]
    code = run_script(command, count, variables_to_install())
    sys.exit(code if code < 2**31 else code - 2**32)  # Windows' crash codes overflow a C int.


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cmd.exe's code page lacks most letters.
    try:
        # On Windows, click would expand * and %NAME% in a script's arguments.
        anyreduce.main(prog_name="anyreduce", windows_expand_args=False)
    except AnyReduceError as error:
        click.echo(f"{type(error).__name__}: {error}", err=True)
        sys.exit(2)
