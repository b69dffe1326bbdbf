"""Runs the tests marked `gpu` on this machine's cards, and writes each result as it comes.

One run is one part. It ends in time, and says how to go on.
"""

import argparse
import sys
from pathlib import Path

from tests.evidence.record import BAD, Record
from tests.evidence.supervisor import Refusal, Supervisor

FAILED, REFUSED, UNFINISHED = 1, 2, 3


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.evidence",
        description=__doc__,
        epilog="Arguments after -- go to pytest. Exits with 1 if a check has failed, and else "
        "with 3 if some are left.",
    )
    parser.add_argument("folder", type=Path, help="for the results")
    parser.add_argument("--start", type=int, help="a check's number (default: where FOLDER ends)")
    parser.add_argument("--seconds", type=float, default=510, help="for this part (default: 510)")
    parser.add_argument("--limit", type=float, default=300, help="for one check (default: 300)")
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    options, for_pytest = parser.parse_args(own), sys.argv[len(own) + 2 :]
    if min(options.seconds, options.limit, 1 if options.start is None else options.start) <= 0:
        parser.error("--start, --seconds and --limit must be above 0")

    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        record = Record(options.folder)
        supervisor = Supervisor(record, for_pytest, options.seconds, options.limit)
        following = supervisor.run(options.start or record.next_number())
    except (OSError, Refusal) as error:
        parser.exit(REFUSED, f"{error}\n")
    print(f"{record.tally()}. See {record.summary}.")
    if following:
        print(f"Some are left. Run this again, or with another folder add --start {following}.")
    has_failed = any(result["outcome"] in BAD for result in record.results())
    return FAILED if has_failed else UNFINISHED if following else 0


sys.exit(main())
