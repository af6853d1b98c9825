"""The real server and the real nodes' code in this process, with Flower's post left out."""

from threading import Lock
from types import SimpleNamespace

import pytest
from flwr.compat.common.recorddict_compat import fitres_to_recorddict

from scope_flwr.config import resolve
from scope_flwr.deploy import node, server
from scope_flwr.runs.folder import RunFolder
from scope_flwr.runs.resume import reopen, resumed_settings
from tests.deploy.helpers import deployed, write_sites


class Sites:
    """`configs` maps node ids to node configs. `tamper` may change a request on its way."""

    def __init__(self, root, tiny, images=None):
        self.root, self.tiny = root, tiny
        self.images = images or write_sites(tiny, root / "images")
        self.configs = {number: self.config(name) for number, name in enumerate("cab")}
        self.folder = RunFolder(root / "out")
        self.tamper = lambda number, ins: ins
        self._turn = Lock()  # the nodes share this process's model

    def config(self, name):
        places = {"data": str(self.images / name), "state": str(self.root / "state" / name)}
        return {"name": name, "model": self.tiny["model"], "device": "cpu"} | places

    def nodes(self):
        return sorted(self.configs)

    def send(self, number, ins, timeout, remind):
        with self._turn:
            if (ins := self.tamper(number, ins)) is None:
                return None
            content = fitres_to_recorddict(node.answer(ins, self.configs[number]), False)
        return SimpleNamespace(has_error=lambda: False, content=content)

    def train(self, **changes):
        own = {"sites": "a+b+c", "output_dir": self.folder.path, "join_timeout": 0.1}
        return server.deploy(resolve(deployed(self.tiny, **own | changes)), None)

    def resume(self, **changes):
        reopen(self.folder, settings := resumed_settings(self.folder, changes))
        return server.deploy(settings, None, begun=True)


@pytest.fixture
def sites(tmp_path, tiny, monkeypatch):
    sites = Sites(tmp_path, tiny)
    monkeypatch.setattr(server, "Mailbox", lambda grid, pause: sites)
    return sites
