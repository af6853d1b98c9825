"""`python -m scope_flwr.flower.keeper SCRATCH GRACE COMMAND...`: run it while stdin is open.

However the launcher ends, `kill -9` included, its end of the pipe closes. The keeper then stops
every process that descends from it, and removes the scratch folder.
"""

import contextlib
import ctypes
import select
import shutil
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(scratch: str, grace: float, command: list[str]) -> None:
    """Run `command` until it ends or stdin closes, and then kill all that it started.

    With `grace`, the command is first asked to stop, and has that many seconds to do so.
    """
    if sys.platform == "linux":  # orphans, such as Ray's, then stay our descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    me = psutil.Process()
    seen: set[psutil.Process] = set()
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while child.poll() is None and not select.select([sys.stdin], [], [], 1)[0]:
            if sys.platform != "linux":
                seen.update(me.children(recursive=True))
        if grace:  # a SuperNode that signs off can come back at once
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(grace)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # No gentler signal for the rest: a run's files are written atomically.
        while processes := seen | set(me.children(recursive=True)):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, timeout=5)
            seen.clear()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), sys.argv[3:])
