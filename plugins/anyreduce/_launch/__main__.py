"""A rank in a fresh interpreter, which does not import the user's script or notebook."""

import functools
import sys
from pathlib import Path

from anyreduce._launch.parcel import call_packed
from anyreduce._launch.rank import Office, run_rank

office = Office(Path(sys.argv[1]), int(sys.argv[2]))
run_rank(office, int(sys.argv[3]), functools.partial(call_packed, office.parcel), {})
