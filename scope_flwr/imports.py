"""Import torch and timm more quickly, in a process that we started ourselves."""

import gc
import sys


def load_torch() -> None:
    """Import them with the garbage collector paused, and keep their objects out of its sight.

    Those objects live as long as the process, so searching them would only cost time.
    """
    if "timm" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import timm  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
