"""Import torch and timm in a process of our own, a quarter sooner."""

import gc
import sys


def load_torch() -> None:
    """Their objects last, so the collector need not search them, now or at the exit."""
    if "timm" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import timm  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
