"""Whether this process has opted in, by `anyreduce run`, `anyreduce enable` or launch()."""

import contextlib

# Closed after the script's own exit handlers, which may still use the default group.
after_the_script = contextlib.ExitStack()
has_hooks = False  # The start-up hook sets it.


def is_serving() -> bool:
    return has_hooks
