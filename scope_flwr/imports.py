"""Make torch quicker to import and to run, in a process that we started ourselves."""

import ctypes
import gc
import platform
import sys
from importlib import import_module

# These are the numbers of glibc's options.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def load_torch(*further: str) -> None:
    """Import them, and any `further` modules, with the garbage collector paused.

    Their objects live as long as the process, so they are also kept out of its sight afterwards.
    """
    missing = [name for name in ("timm", *further) if name not in sys.modules]
    if not missing or not gc.isenabled():
        return
    _reuse_memory()
    gc.disable()
    try:
        for name in missing:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _reuse_memory() -> None:
    """Keep the memory that a step frees, or else the next step must fault each page in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 256 * 2**20)
        # A thread's own arena gives its memory back whatever that threshold is.
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)
