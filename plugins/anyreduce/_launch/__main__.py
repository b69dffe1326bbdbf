"""The entry point of a rank in a fresh interpreter. It does not import the user's script."""

import functools
import sys
from pathlib import Path

from anyreduce._launch.pickling import call_saved
from anyreduce._launch.worker import RankContext, run_rank

context = RankContext(Path(sys.argv[1]), int(sys.argv[2]))
run_rank(context, int(sys.argv[3]), functools.partial(call_saved, context.function), {})
