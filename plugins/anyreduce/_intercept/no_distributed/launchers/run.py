"""Stands in for torch.distributed.run, which is torchrun. Stock's cannot be imported."""

import runpy
import sys


def main(*options: str) -> None:
    """Hand the arguments to `anyreduce run`, which takes torchrun's."""
    sys.argv[1:1] = ["run", "--as-torchrun", *options]
    runpy.run_module("anyreduce", run_name="__main__")


if __name__ == "__main__":
    main()
