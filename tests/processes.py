"""Start real Flower processes from a test, and stop them again."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from scope_flwr.flower.environment import private_environment
from scope_flwr.store.folder import RunFolder
from tests.helpers import COMMAND, arguments, wait_for


def start(settings, folder, **options):
    words = [*COMMAND, "run", *arguments(settings), f"output_dir={folder}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(words, start_new_session=True, **pipes, **options)


def family_once_training(launcher, folder):
    wait_for(lambda: launcher.poll() is not None or len(RunFolder(folder).events()) > 2)
    assert launcher.poll() is None, launcher.stdout.read()
    return psutil.Process(launcher.pid).children(recursive=True)


@contextmanager
def kept(script, **variables):
    """Run a shell script with Flower's and Ray's switches, and stop whatever it leaves running."""
    scratch = Path(tempfile.mkdtemp(prefix="scope", dir="/tmp"))
    environment = private_environment(scratch) | variables
    keeper = [sys.executable, "-m", "scope_flwr.flower.keeper", str(scratch), "0"]
    process = subprocess.Popen(
        [*keeper, "sh", "-c", f"({script}) >output 2>&1; touch done; sleep 900"],
        stdin=subprocess.PIPE,
        cwd=scratch,
        env=environment,
    )
    try:
        wait_for((scratch / "done").exists)
        yield (scratch / "output").read_text()
    finally:
        process.stdin.close()
        process.wait()
