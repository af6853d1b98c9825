"""Import torch and timm more quickly, in a process that we started ourselves."""

import gc
import sys
from importlib import import_module


def load_torch(*further: str) -> None:
    """Import them, and any `further` modules, with the garbage collector paused.

    Their objects live as long as the process, so they are also kept out of its sight afterwards.
    """
    missing = [name for name in ("timm", *further) if name not in sys.modules]
    if not missing or not gc.isenabled():
        return
    gc.disable()
    try:
        for name in missing:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()
