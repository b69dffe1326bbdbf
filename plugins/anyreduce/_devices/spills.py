"""Warns when a GPU is full and training goes on, since Windows' driver then uses system memory.

It is installed in the middle of `import torch`, so it does not import torch at the top.
"""

import functools
import platform
import sys
import time

from anyreduce._log import log

# The optimizer's state exists from the first step, and meets the activations in the second.
_FIRST_STEPS, _INTERVAL = 2, 1.0
_SETTING = (
    'To get an out-of-memory error instead, set "CUDA - Sysmem Fallback Policy" to "Prefer No '
    'Sysmem Fallback" in the NVIDIA Control Panel, under "Manage 3D settings".'
)

_steps, _last_look, _is_done = 0, 0.0, False


@functools.cache
def watch_for_spills() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_after_step)


def warn_if_spilled() -> None:
    global _is_done
    try:
        full = None if _is_done else _full_gpu()
    except RuntimeError:  # An allocator of the program's own keeps no counts.
        _is_done = True
        return
    if full is not None:
        _is_done = True
        log.warning(
            "anyreduce: cuda:%d is full. Windows' driver then keeps the rest in system memory, "
            "which makes each step many times slower. Use a smaller batch, close other programs on "
            "that GPU, or share the model among GPUs with anyreduce.split(). %s",
            full,
            "WSL2 ignores the driver's setting against this." if _is_wsl() else _SETTING,
        )


def _full_gpu() -> int | None:
    import torch

    on_nvidia = torch.version.cuda and torch.cuda.is_initialized()
    for index in range(torch.cuda.device_count() if on_nvidia else 0):
        if peak := torch.cuda.max_memory_reserved(index):  # Else to ask would open a context.
            # A driver that does not spill refuses an allocation while some memory is still free.
            free, total = torch.cuda.mem_get_info(index)
            # Linux has pools of managed memory, which may be larger than the GPU.
            if free == 0 or (peak > total and (sys.platform == "win32" or _is_wsl())):
                return index
    return None


def _is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def _after_step(*_: object) -> None:
    import torch

    global _steps, _last_look
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return
    _steps += 1
    is_due = _steps <= _FIRST_STEPS or time.monotonic() > _last_look + _INTERVAL
    if is_due and not torch.cuda.is_current_stream_capturing():
        _last_look = time.monotonic()
        warn_if_spilled()
