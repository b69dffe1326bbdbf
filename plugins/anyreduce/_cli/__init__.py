"""The command line: `arguments` parses it, and each command that needs more has a folder."""

from anyreduce._cli.arguments import main

__all__ = ["main"]
