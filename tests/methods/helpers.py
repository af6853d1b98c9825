import json
import textwrap
from pathlib import Path

from flwr.common import Code, parameters_to_ndarrays

from scope_flwr import wire
from scope_flwr.config import find_method, resolve
from scope_flwr.simulation import node
from scope_flwr.simulation.run import simulate
from tests.models.helpers import write_with_text


def small(tiny, method, **changes):
    """Settings for a run of a second or less, with the method's own network."""
    values = {"method": method, "dataset": tiny["dataset"], "device": "cpu", "image_size": 16}
    values |= {"comm": 2, "batch_size": 8, "network_width": 8, "network_depth": 2}
    values |= {"head_width": 16, "num_clients": 3, "pretrain_epochs": 3, "validate_every": 1}
    values = {k: v for k, v in values.items() if k not in find_method(method).fixed} | changes
    settings = resolve(values)
    if settings.network == "vit_adapters":
        values |= {"model": tiny["model"]}
    if settings.head_init == "text":
        values |= {"model": str(write_with_text(Path(tiny["model"]).with_name("siglip"), "siglip"))}
    by_protocol = {"unseen": {"test_domain": "grey"}, "unlabelled": {"source_domain": "grey"}}
    return by_protocol.get(settings.protocol, {}) | values


def train(tiny, folder, method, **changes):
    return simulate(resolve(small(tiny, method, **changes) | {"output_dir": folder}))


def write(folder, yaml, code="", name="idea"):
    """Write a user's method, and return what `method=` takes for it."""
    folder.mkdir(exist_ok=True)
    (folder / "idea.py").write_text(textwrap.dedent(code))
    (folder / f"{name}.yaml").write_text(yaml)
    return str(folder / f"{name}.yaml")


def listen(monkeypatch):
    """Collect (site, request, reply) for every exchange of the runs that follow."""
    heard, answer = [], node.answer

    def record(ins):
        result = answer(ins)
        if result.status.code != Code.OK:
            return result
        request = wire.unpack(parameters_to_ndarrays(ins.parameters), ins.config)
        reply = wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics)
        heard.append((json.loads(ins.config["address"])["site"], request, reply))
        return result

    monkeypatch.setattr(node, "answer", record)
    return heard


def of_kind(heard, kind, number=None):
    steps = ((own, own[1].fields["step"]) for own in heard)
    return [own for own, step in steps if step[0] == kind and number in (None, step[1])]
