"""Sites' folders, and a federation of real processes on loopback."""

import json
import os
import shutil
import subprocess
import tarfile
import textwrap
from contextlib import suppress

import psutil
from flwr.common import FitIns, parameters_to_ndarrays

from scope_flwr import wire
from scope_flwr.config import resolve
from scope_flwr.deploy.bundles import write_bundles
from scope_flwr.deploy.logs import read_audit
from scope_flwr.flower.processes import free_port
from scope_flwr.simulation.run import simulate
from tests.helpers import COMMAND, arguments, running, wait_for
from tests.release.conftest import ARCHIVE

DOMAINS = {"a": "blue", "b": "green", "c": "red", "d": "grey"}
# The policy of a site that lets everything leave, so that a test can read it.
OPEN = {"require_secure_aggregation": False, "report_small_classes": True}
# All that a site's replies may say outside a secure sum.
PUBLIC = {"site", "step", "fingerprint", "seconds", "secure", "classes", "val", "consent", "fewest"}
_GATE = """
import json, pathlib, time
from scope_flwr.deploy import node
root, fit = pathlib.Path({root!r}), node.fit
def held_up(settings, site, ins):
    kind, number, *_ = json.loads(ins.config["fields"])["step"]
    while kind == "train" and (root / f"closed-{{number}}").exists():
        (root / f"waiting-{{number}}").touch()
        time.sleep(0.2)
    return fit(settings, site, ins)
node.fit = held_up
"""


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
    """The settings that a coordinator gives: none about data or devices. They are in the clear."""
    own = {k: v for k, v in tiny.items() if k not in ("dataset", "test_domain", "device")}
    return own | {"secure_aggregation": False} | changes


def simulated(settings, images, folder):
    return simulate(resolve(settings | {"dataset": images, "output_dir": folder, "device": "cpu"}))


class Federation:
    def __init__(self, root, tiny, names, released=False, host="127.0.0.1", policy=OPEN):
        self.root, self.tiny, self.processes = root, tiny, {}
        self.variables = {}  # by process
        self.inside = lambda name: []  # the words that put a process into its network namespace
        self.images = write_sites(tiny, root / "images", names)
        self.folder = root / "federation"
        self.coordinator, self.port = self.folder / "coordinator", free_port()
        write_bundles(self.folder, list(names), host, self.port)
        if released:
            self._use_the_releases_files(self.port)
        for name in names:
            self.configure(name)
            for key, value in policy.items():
                self.configure(name, f"{key} = {json.dumps(value)}")

    def configure(self, name, lines=None):
        model = f'model = "{self.tiny["model"]}"' if "model" in self.tiny else ""
        lines = lines or f'{model}\ndevice = "cpu"'
        with (self.folder / "sites" / name / "node.toml").open("a") as file:
            file.write(f"{lines}\n")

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
                [*self.inside(name), *COMMAND, *map(str, words)],
                stdout=log,
                stderr=log,
                cwd=cwd or self.root,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | self.variables.get(name, {}),
            )
        return self.processes[name]

    def patch(self, name, code):
        """Have that site's node run `code` as it starts."""
        (folder := self.root / f"patch-{name}").mkdir(exist_ok=True)
        guard = 'import sys\nif "scope_flwr.deploy.resident" in sys.orig_argv[:3]:\n'
        (folder / "sitecustomize.py").write_text(guard + textwrap.indent(code, "    "))
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        self.variables[name] = {"PYTHONPATH": os.pathsep.join(paths)}

    def add_gate(self, name):
        """Let `close_gate` hold that site up, while its heartbeats go on."""
        self.patch(name, _GATE.format(root=str(self.root)))

    def close_gate(self, number):
        """Hold the site up in that round of any run, until `open_gates`."""
        (self.root / f"waiting-{number}").unlink(missing_ok=True)
        (self.root / f"closed-{number}").touch()

    def is_at_gate(self, number):
        return (self.root / f"waiting-{number}").exists()

    def open_gates(self):
        for path in self.root.glob("closed-*"):
            path.unlink()

    def start_link(self):
        times = self.said("link").count("Ready at")
        link = self.start("link", "deploy", "link", self.coordinator, "--bind", "127.0.0.1")
        wait_for(lambda: self.said("link").count("Ready at") > times or link.poll() is not None)
        assert link.poll() is None

    def start_node(self, name):
        self.start(
            name, "deploy", "node", self.folder / "sites" / name, "--data", self.images / name
        )

    def start_all(self):
        self.start_link()
        for site in self.images.iterdir():
            self.start_node(site.name)

    def train(self, settings, folder):
        """Return the `deploy run` process, whose output is `said("run")`."""
        (self.root / "run.log").unlink(missing_ok=True)
        words = ["deploy", "run", self.coordinator, f"output_dir={folder}"]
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
