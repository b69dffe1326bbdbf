"""`anyreduce run`: its options, which are torchrun's for one host, and the command it starts."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from anyreduce._errors import OptionError
from anyreduce._intercept import idle_gpus
from anyreduce._intercept.enabling import starts_hook
from anyreduce._intercept.pythonpath import variables_to_install
from anyreduce._intercept.site._anyreduce_hook import MARKER
from anyreduce._launch.command import become, find_program, is_python_script
from anyreduce._launch.script import run_job
from anyreduce._log import print_to_stderr
from anyreduce._options import parse_rank_count
from anyreduce._process.job import STATS_VARIABLE, RankStats, load_records
from anyreduce._rendezvous.environment import variables_for_ranks
from anyreduce._rendezvous.sockets import describe_taken

_USE_TORCHRUN = "Put `anyreduce run` in front of the whole line: anyreduce run torchrun ..."
_NO_TORCHRUN = (
    "This torch was built without torch.distributed, and anyreduce stands in for its torchrun only "
    "to start one rank, once."
)
_USE_ENABLE = "To serve every process of a Python, run `python -m anyreduce enable` with it."
_LAUNCHERS = ("torchrun", "accelerate")


# How much more of its time every other rank must wait, for one to be named.
_CLEAR_LEAD = 0.1
_NO_STATS = (
    "anyreduce: no stats, since no collective went over shm or our gloo backend. One rank makes "
    "none, and where NCCL or stock Gloo serves a job, torch.profiler shows its calls."
)


def _torchrun_option(name: str, *aliases: str, **settings: Any) -> Callable[[Any], Any]:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    return click.option(*spellings, *aliases, **settings)


@click.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@_torchrun_option(
    "nproc-per-node",
    "--nproc",
    "-n",
    "ranks",
    metavar="N",
    help='Start N ranks, or with "auto" one for each GPU.',
)
@click.option("-m", "--module", is_flag=True, help="COMMAND is a module, as with python -m.")
@click.option("--stats", is_flag=True, help="At the end, say where each rank's time went.")
@_torchrun_option("master-addr", metavar="HOST", help="The ranks' MASTER_ADDR.")
@_torchrun_option("master-port", type=click.IntRange(0, 65535), help="By default, a free one.")
@_torchrun_option("standalone", is_flag=True, help="Use loopback and a free port.")
@_torchrun_option("nnodes", "--nnode", metavar="1", help="For more, use `anyreduce run torchrun`.")
@_torchrun_option("node-rank", hidden=True)
@_torchrun_option("max-restarts", hidden=True)
@_torchrun_option("rdzv-id", hidden=True)
@_torchrun_option("rdzv-backend", hidden=True)  # The ranks of one host need no such service.
@_torchrun_option("rdzv-endpoint", hidden=True)
@_torchrun_option("no-python", is_flag=True, hidden=True)
# For the stand-ins of torch's launchers, on a build without torch.distributed.
@_torchrun_option("as-torchrun", is_flag=True, hidden=True)
@_torchrun_option("local-rank-argument", is_flag=True, hidden=True)
@_torchrun_option("use-env", is_flag=True, hidden=True)
@click.argument("command")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    command: str, arguments: tuple[str, ...], module: bool, stats: bool, **options: Any
) -> None:
    """Run a script or any command unedited, even one that has "nccl" written into it.

    With -n, this stands in for torchrun. Without, COMMAND runs once, and may start ranks of its
    own. All that follows COMMAND is passed to it.
    """
    _require_one_host(command, options)
    ranks = _variables_for_ranks(options)
    if len(ranks) > 1 and options["as_torchrun"]:
        raise OptionError(
            f"{_NO_TORCHRUN}\nTrain on one GPU. A script that uses anyreduce's own group or "
            f"strategy can have more, with `anyreduce run -n {len(ranks)}`."
        )
    if len(ranks) > 1 and not module and command in _LAUNCHERS:
        raise OptionError(f"{command} starts the ranks itself. Leave out -n, and tell it instead.")
    shared = variables_to_install()
    # An embedded Python ignores PYTHONPATH. So does one started with -E, but not its children.
    is_hooked = not sys.flags.ignore_environment or starts_hook({**os.environ, **shared})
    unbuffered = ["-u"] * bool(ranks)  # Or the last output of a rank that is stopped would be lost.
    if module or (is_python_script(command) and not options["no_python"]):
        python = [
            sys.executable,
            *unbuffered,
            *([] if is_hooked else ["-m", "anyreduce._intercept"]),
        ]
        program = [*python, *(["-m"] if module else []), command]
    else:
        program = [find_program(command)]
        shared |= {"PYTHONUNBUFFERED": "1"} if unbuffered else {}

    if not is_hooked:
        print_to_stderr(
            f"anyreduce: {sys.executable} ignores PYTHONPATH, so the hook cannot be installed in "
            f"the processes that {command} starts. {_USE_ENABLE}"
        )
    if options["local_rank_argument"] and not options["use_env"]:
        program.append("--local-rank=0")  # The stand-ins start one rank.

    def at_end(folder: str, succeeded: bool = False) -> None:
        _note_if_unhooked(folder)
        if stats:
            print_to_stderr(render_stats(load_records(folder, RankStats)))
        if succeeded and ranks:  # A script with no optimizer shows it only now.
            idle_gpus.require_no_separate_copies(folder, len(ranks))

    if not (ranks or stats or sys.platform == "win32"):
        become([*program, *arguments], shared, MARKER, at_end)
    if len(ranks) > 1:
        shared |= idle_gpus.variables_to_watch()
    code = run_job([*program, *arguments], ranks, shared, at_end, [STATS_VARIABLE] * stats)
    if code < 0:  # End as the command did.
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code if code < 2**31 else code - 2**32)  # Windows' crash codes overflow a C int.


def _require_one_host(command: str, options: dict[str, Any]) -> None:
    fix = f"{_NO_TORCHRUN} Leave the option out." if options["as_torchrun"] else _USE_TORCHRUN
    if command.startswith("-") and not os.path.exists(command):
        option = command.partition("=")[0]
        raise click.UsageError(f"No such option: {option}. Is it torchrun's? {fix}")
    allowed = {"nnodes": ("1", "1:1"), "node_rank": ("0",), "max_restarts": ("0",)}
    for name, values in allowed.items():
        if options[name] is not None and options[name].strip() not in values:
            raise OptionError(
                f"--{name}={options[name]} needs torchrun: this launcher starts the ranks of one "
                f"host, once.\n{fix}"
            )


def _variables_for_ranks(options: dict[str, Any]) -> Sequence[dict[str, str]]:
    if all(value is None or value is False for value in options.values()):
        return []
    # With any option of torchrun's, this is a torchrun line, whose default is one rank.
    asked = "1" if options["ranks"] is None else options["ranks"]
    count = os.cpu_count() if asked == "cpu" else parse_rank_count("-n", asked)
    if count is None:
        from anyreduce._devices.placement import one_rank_per_gpu

        count = one_rank_per_gpu()
    named = {"TORCHELASTIC_RUN_ID": options["rdzv_id"]}
    if not options["standalone"]:
        named |= {"MASTER_ADDR": options["master_addr"], "MASTER_PORT": options["master_port"]}
    if (port := named.get("MASTER_PORT")) and (taken := describe_taken(port)):
        raise OptionError(f"{taken}.\nLeave out --master-port, and a free port is chosen.")
    given = {name: str(value) for name, value in named.items() if value}
    return [own | given for own in variables_for_ranks(count)]


def _note_if_unhooked(folder: str) -> None:
    if not Path(folder, MARKER).exists():
        print_to_stderr(
            "anyreduce: nothing was served, since the hook reached no Python of this command. It "
            "is lost on an embedded Python, under python -I, -E or -S, and where PYTHONPATH is "
            f"overwritten. {_USE_ENABLE}"
        )


def render_stats(ranks: Sequence[RankStats]) -> str:
    if not ranks:
        return _NO_STATS
    lines = [
        f"{_name(each)}: {each.transferring / each.elapsed:.0%} on transfers and "
        f"{_waiting(each):.0%} waiting for others, in {each.elapsed:.1f} s and "
        f"{each.calls:,} call{'s' * (each.calls != 1)}"
        for each in sorted(ranks, key=lambda each: each.rank)
    ]
    slowest, *others = sorted(ranks, key=_waiting)
    is_one_job = len({each.rank for each in ranks}) == len(ranks)
    if others and is_one_job and (lead := _waiting(others[0]) - _waiting(slowest)) >= _CLEAR_LEAD:
        lines.append(f"{_name(slowest)} holds the others back, for {lead:.0%} of the time")
    return "\n".join(f"anyreduce: {line}." for line in lines)


def _name(stats: RankStats) -> str:
    return f"rank {stats.rank} ({stats.device})"


def _waiting(stats: RankStats) -> float:
    return stats.waiting / stats.elapsed
