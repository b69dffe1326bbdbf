"""One check: `python -m anyreduce._cli.verify.child FRAMEWORK DEVICE...`, in an empty folder."""

import faulthandler
import importlib
import math
import os
import sys
import traceback
from collections.abc import Sequence

import msgspec

from anyreduce._cli.verify import pytorch, split
from anyreduce._cli.verify.results import FAIL, PASS, SKIP, SPLIT, Check
from anyreduce._ddp import parity
from anyreduce._errors import DependencyError
from anyreduce._process.child import report_to_parent
from anyreduce._versions import ADAPTERS

_LONGEST_CAUSE = 600


def _check(name: str, devices: Sequence[str]) -> Check:
    if name == SPLIT:
        return split.check(devices)
    # Read as Ray is imported. It then listens on loopback alone, and reports nothing.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    kind = devices[0].partition(":")[0]
    device = devices[0] if len(set(devices)) == 1 else kind
    if name in ADAPTERS:
        plan, ranks = importlib.import_module(f"anyreduce_{name}._verify").train(
            device, len(devices)
        )
    else:
        plan, ranks = pytorch.train(name, device, len(devices))

    error, cause = parity.compare_with_one_process(ranks)
    if (found := [rank.device_type for rank in ranks]) != [kind] * len(devices):
        cause = f"The ranks trained on {', '.join(found)}."
    cause = cause or _wasted_context(ranks)
    return Check(
        name,
        FAIL if cause else PASS,
        cause,
        backend=plan.backend,
        passed_over=tuple(f"{backend}: {why}" for backend, why in plan.passed_over.items()),
        weight_error=error if math.isfinite(error) else None,
        gpus_opened=tuple(rank.gpus_opened for rank in ranks),
    )


def _wasted_context(ranks: Sequence[parity.Trained]) -> str | None:
    for rank, trained in enumerate(ranks):
        if len(trained.gpus_opened) > 1:
            return (
                f"The weights are right, but rank {rank} has opened a context on "
                f"{' and '.join(trained.gpus_opened)}. Each takes several hundred MB of its GPU.\n"
                "You can still train, with that much less memory. Please report this."
            )
    return None


def _explain(name: str, error: Exception) -> Check:
    lacks_a_package = isinstance(error, DependencyError) and error.name
    if lacks_a_package or isinstance(error, parity.NotApplicable):
        return Check(name, SKIP, str(error))
    traceback.print_exc()
    error = getattr(error, "cause", None) or error  # Ray's error holds a whole traceback.
    return Check(name, FAIL, f"{type(error).__name__}: {str(error)[:_LONGEST_CAUSE]}")


if __name__ == "__main__":
    faulthandler.enable()
    try:
        check = _check(sys.argv[1], sys.argv[2:])
    except Exception as error:
        check = _explain(sys.argv[1], error)
    report_to_parent(msgspec.to_builtins(check))
