"""The real server and the real nodes' code in this process, with Flower's post left out."""

from threading import Lock
from types import SimpleNamespace

import pytest

from scope_flwr.config import resolve
from scope_flwr.deploy import node, server
from scope_flwr.deploy.evaluation import SiteEvaluation
from scope_flwr.flower.messages import reply_content
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.resume import reopen, resumed_settings
from tests.deploy.helpers import OPEN, deployed, write_sites


class Sites:
    """`configs` maps node ids to node configs. `tamper` may change a request on its way."""

    def __init__(self, root, tiny, images=None, policy=OPEN):
        self.root, self.tiny, self.policy = root, tiny, policy
        self.images = images or write_sites(tiny, root / "images")
        self.configs = {number: self.config(name) for number, name in enumerate("cab")}
        self.folder = RunFolder(root / "out")
        self.tamper = lambda number, ins: ins
        self.loses = lambda number, ins: False  # the reply, after the site has sent it
        self.heard = []
        self._turn = Lock()  # the nodes share this process's model

    def config(self, name):
        places = {"data": str(self.images / name), "state": str(self.root / "state" / name)}
        return {"name": name, "model": self.tiny["model"], "device": "cpu"} | places | self.policy

    def nodes(self):
        return sorted(self.configs)

    def send(self, number, ins, timeout, remind):
        with self._turn:
            if (ins := self.tamper(number, ins)) is None:
                return None
            content = reply_content(result := self.answer(number, ins))
            self.heard.append((self.configs[number]["name"], ins, result))
            if self.loses(number, ins):
                return None
        return SimpleNamespace(has_error=lambda: False, content=content)

    def answer(self, number, ins):
        return node.answer(ins, self.configs[number])

    def add(self, name):
        write_sites(self.tiny, self.images, name)
        self.configs[len(self.configs)] = self.config(name)

    def train(self, **changes):
        names = "a+b+c+d" if (self.images / "d").exists() else "a+b+c"
        own = {"sites": names, "output_dir": self.folder.path, "join_timeout": 0.1}
        given = deployed(self.tiny, **own | changes)
        if self.policy is not OPEN and "secure_aggregation" not in changes:
            del given["secure_aggregation"]
        return server.deploy(resolve(given), None)

    def evaluate(self, sensitivity=None, positive=None):
        names = sorted(config["name"] for config in self.configs.values())
        return SiteEvaluation(self.folder, names, sensitivity, positive).do(self)

    def resume(self, **changes):
        reopen(self.folder, settings := resumed_settings(self.folder, changes))
        return server.deploy(settings, None, begun=True)


@pytest.fixture
def sites(tmp_path, tiny, monkeypatch):
    sites = Sites(tmp_path, tiny)
    monkeypatch.setattr(server, "Mailbox", lambda grid, pause: sites)
    return sites


@pytest.fixture
def silent(tmp_path, tiny, monkeypatch):
    """Sites whose configs say nothing of a policy, and a coordinator who asks for no protection."""
    sites = Sites(tmp_path, tiny, policy={})
    monkeypatch.setattr(server, "Mailbox", lambda grid, pause: sites)
    return sites
