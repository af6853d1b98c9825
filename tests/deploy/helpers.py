"""Sites' folders, and a federation of real processes on loopback."""

import json
import os
import shutil
import subprocess
import tarfile
from contextlib import suppress

import psutil
from flwr.common import FitIns, parameters_to_ndarrays

from scope_flwr import wire
from scope_flwr.config import resolve
from scope_flwr.deploy.logs import read_audit
from scope_flwr.federation.simulation import simulate
from scope_flwr.flower.processes import free_port
from tests.helpers import COMMAND, arguments, command, running, wait_for
from tests.release.conftest import ARCHIVE

DOMAINS = {"a": "blue", "b": "green", "c": "red", "d": "grey"}


def write_sites(tiny, folder, names="abc"):
    for name in names:
        shutil.copytree(f"{tiny['dataset']}/{DOMAINS[name]}", folder / name)
    return folder


def step_of(ins):
    return tuple(json.loads(ins.config["fields"])["step"][:2])


def rewritten(ins, run=None, **settings):
    address = json.loads(ins.config["address"])
    address["settings"] |= settings
    address["run"] = run or address["run"]
    return FitIns(ins.parameters, ins.config | {"address": json.dumps(address)})


def packet_of(result):
    return wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics)


def audit_of(state):
    return list(read_audit(state))


def deployed(tiny, **changes):
    """The settings that a coordinator gives: none about data or devices."""
    own = {k: v for k, v in tiny.items() if k not in ("dataset", "test_domain", "device")}
    return own | changes


def simulated(settings, images, folder):
    return simulate(resolve(settings | {"dataset": images, "output_dir": folder, "device": "cpu"}))


class Federation:
    def __init__(self, root, tiny, names, released=False):
        self.root, self.processes = root, {}
        self.images = write_sites(tiny, root / "images", names)
        self.folder = root / "federation"
        port = free_port()
        options = ["--sites", ",".join(names), "--host", "127.0.0.1", "--port", port]
        assert command("deploy", "init", self.folder, *options).returncode == 0
        if released:
            self._use_the_releases_files(port)
        for site in self.folder.glob("sites/*"):
            with (site / "node.toml").open("a") as file:
                file.write(f'model = "{tiny["model"]}"\ndevice = "cpu"\n')

    def _use_the_releases_files(self, port):
        for peers in self.folder.glob("sites/*/peers"):
            shutil.rmtree(peers)
        with tarfile.open(ARCHIVE) as archive:
            for path in [*self.folder.rglob("federation.json"), *self.folder.rglob("node.toml")]:
                content = archive.extractfile(f"./{path.relative_to(self.root)}").read()
                path.write_bytes(content.replace(b'"port": 8000', b'"port": %d' % port))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        family = [p for name in self.processes for p in self.family(name)]
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.wait(60)
        if exception[0]:
            print(*(f"--- {name}\n{self.said(name)[-3000:]}" for name in self.processes))
        else:
            wait_for(lambda: not running(family), 30)

    def start(self, name, *words, cwd=None):
        with (self.root / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [*COMMAND, *map(str, words)],
                stdout=log,
                stderr=log,
                cwd=cwd or self.root,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
            )
        return self.processes[name]

    def start_link(self):
        times = self.said("link").count("Ready at")
        link = self.start("link", "deploy", "link", self.folder / "coordinator")
        wait_for(lambda: self.said("link").count("Ready at") > times or link.poll() is not None)
        assert link.poll() is None

    def start_node(self, name):
        self.start(
            name, "deploy", "node", self.folder / "sites" / name, "--data", self.images / name
        )

    def train(self, settings, folder):
        """Start everything, and return the `deploy run` process."""
        self.start_link()
        for site in self.images.iterdir():
            self.start_node(site.name)
        words = ["deploy", "run", self.folder / "coordinator", f"output_dir={folder}"]
        return self.start("run", *words, *arguments(settings))

    def said(self, name):
        log = self.root / f"{name}.log"
        return log.read_text() if log.exists() else ""

    def family(self, name):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.processes[name].pid)
            return [process, *process.children(recursive=True)]
        return []

    def kill(self, name):
        """As a power cut would: nothing signs off."""
        family = self.family(name)
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    act(process)
        self.processes[name].wait()
