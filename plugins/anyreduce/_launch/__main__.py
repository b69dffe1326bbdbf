"""A rank in a fresh interpreter, which does not import the user's script or notebook."""

import functools
import sys
from pathlib import Path

from anyreduce._launch.pickling import call_packed
from anyreduce._launch.worker import RankContext, run_rank

context = RankContext(Path(sys.argv[1]), int(sys.argv[2]))
run_rank(context, int(sys.argv[3]), functools.partial(call_packed, context.parcel), {})
