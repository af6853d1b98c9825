"""Every method gets the extras, and a user's client is not passed over in silence."""

import textwrap

import numpy as np
import pytest
import yaml

from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.files import read_mapping, write_json
from scope_flwr.store.model_file import load_model
from scope_flwr.store.resume import resumed_settings
from scope_flwr.strategies.selection import Selection, Snapshot
from scope_flwr.training.centring import SiteCentring
from scope_flwr.training.runtime import backbone_of
from tests.helpers import arguments, command, same, tensors
from tests.methods.helpers import small, train, write

ONE_ROUND = {"comm": 1, "select_by": "last", "network": "vit_adapters", "local_epochs": 1}
NORM = "self.network.vit.vit.blocks[1].norm1.weight"

OWN_LOOP = """
def train(self, step, request, reply):
    images, head = self.site.train, self.network.head
    features, labels = self.learner.features(images), torch.tensor(images.labels)
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(head({features}), labels)
    loss.backward()
    optimizer.step()
    reply.losses = {{"loss": loss.item()}}
"""
EVERY_HOOK = """
def work(self, step, request, reply):
    super().work(step, request, reply)
def train(self, step, request, reply):
    super().train(step, request, reply)
def losses(self, encoding, labels):
    return {"mine": torch.nn.functional.cross_entropy(self.network.head(encoding.features), labels)}
def further_losses(self, features, labels):
    scale = torch.ones((), requires_grad=True)
    (slope,) = torch.autograd.grad((scale * features).mean(), scale, create_graph=True)
    return {"invariance": slope.square()}
"""


def client(folder, body, parent="fedavg"):
    base = {"fedavg": "FedAvgClient", "scope": "ScopeClient"}[parent]
    code = f"import torch\nfrom scope_flwr.clients import {base}\nclass Mine({base}):\n"
    yaml = f"extends: {parent}\nclient: idea:Mine"
    return write(folder / "idea", yaml, code + textwrap.indent(body, "    "))


def on_start(line):
    return f"def __init__(self, *given):\n    super().__init__(*given)\n    {line}\n"


def around_training(before, after="pass"):
    return f"def train(self, *given):\n    {before}\n    super().train(*given)\n    {after}\n"


def with_loss(term):
    return f"def further_losses(self, features, labels):\n    return {{'mine': {term}}}\n"


@pytest.mark.parametrize(
    "method",
    [
        *("fedavg", "lora", "frozen", "fedprox", "fedga", "arith"),
        pytest.param((EVERY_HOOK, "fedavg"), id="hooks on fedavg"),
        pytest.param((EVERY_HOOK, "scope"), id="hooks on scope"),
        pytest.param((OWN_LOOP.format(features="self.centred(features, labels)"),), id="own loop"),
    ],
)
def test_the_extras_act_by_default(tiny, tmp_path, monkeypatch, method):
    batches, in_batch = [], SiteCentring.in_batch
    monkeypatch.setattr(
        SiteCentring, "in_batch", lambda *given: batches.append(1) or in_batch(*given)
    )
    method = method if isinstance(method, str) else client(tmp_path, *method)
    rounds = 0 if method == "frozen" else 1
    given = {"comm": rounds, "network": "vit_adapters", "recipe_of": "scope", "local_steps": 2}
    folder = train(tiny, tmp_path / "out", method, **given)
    model, description = load_model(folder.model)
    assert model.centre is not None and bool(batches) == bool(rounds)
    assert description.run_settings().centres and description.run_settings().corrects
    start = next(event for event in folder.events() if event["event"] == "validation")
    assert start["round"] == 0 and start["balanced_accuracy"] > 0.9


def test_a_second_run_in_one_process_starts_from_the_bare_backbone_too(tiny, tmp_path):
    options = ONE_ROUND | {"recipe_of": "scope"}
    assert same(*(tensors(train(tiny, tmp_path / name, "fedprox", **options)) for name in "ab"))


def test_a_lone_site_starts_from_the_head_of_its_own_images(tiny, tmp_path):
    options = ONE_ROUND | {"lr": 1e-9}
    solved = train(tiny, tmp_path / "solved", "local", **options).result()
    random = train(tiny, tmp_path / "random", "local", own_head=False, **options).result()
    assert solved["test_accuracy"] > 0.9 > 0.6 > random["test_accuracy"]


def test_a_stored_run_whose_method_ignored_centring_goes_on_without_it(tiny, tmp_path):
    folder = train(tiny, tmp_path, "fedprox", site_centring=False, recipe_of="scope", **ONE_ROUND)
    stored, traits = read_mapping(folder.settings), read_mapping(folder.traits_file)
    folder.settings.write_text(yaml.safe_dump(stored | {"site_centring": True}))
    assert resumed_settings(folder, {}).centres
    traits["reads"].remove("site_centring")
    write_json(folder.traits_file, traits)
    assert not resumed_settings(folder, {}).centres


@pytest.mark.parametrize(("recipe", "chosen"), [("tuned", 1), ("paper", 2)])
@pytest.mark.parametrize("summed", [False, True])
def test_a_round_that_gives_up_a_rare_class_is_not_chosen(recipe, chosen, summed):
    selection = Selection(resolve({"recipe": recipe}), lambda event: None, {"a": 100})
    for number, right in enumerate([(80, 9), (90, 1)], 1):
        snapshot = Snapshot(number, tallies={"a": [list(right), [90, 10]]})
        selection.advance(Snapshot(number, pooled=snapshot.validation()) if summed else snapshot)
    selection.judge()
    assert selection.chosen.round == chosen


REFUSED = {
    "unfrozen at the start": (on_start(f"{NORM}.requires_grad_(True)"), "unfreezes .*norm1.weight"),
    "unfrozen for a while": (
        around_training(f"{NORM}.requires_grad_(True)", f"{NORM}.requires_grad_(False)"),
        "unfreezes .*norm1.weight",
    ),
    "unfrozen in a loss": (
        with_loss("self.backbone.vit.norm.requires_grad_(True).bias.sum()"),
        "unfreezes .*norm.bias and 1 more",
    ),
    "changed": (around_training(f"{NORM}.data.mul_(3)"), "changes the backbone's .*norm1.weight"),
    "changed before a mistake": (on_start(f"{NORM}.data.mul_(3), 1 / 0"), "ZeroDivisionError"),
    "replaced": (
        on_start("self.backbone.vit.norm = torch.nn.LayerNorm(128)"),
        "changes the backbone's norm.bias",
    ),
    "added to the network": (
        on_start("self.network.projector = torch.nn.Linear(128, 2)"),
        "adds projector.bias and 1 more",
    ),
    "added to the client": (
        on_start("self.projector = torch.nn.Linear(128, 2)")
        + with_loss("self.projector(features).square().mean()"),
        "depends on self.projector.bias and 1 more, which nothing trains",
    ),
    "a bare tensor": (
        on_start("self.scale = torch.ones((), requires_grad=True)")
        + with_loss("self.scale * features.square().mean()"),
        "depends on self.scale",
    ),
    "no centring": (OWN_LOOP.format(features="features"), "without site centring"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_be_ignored_is_refused_and_reaches_no_other_run(tiny, tmp_path, case):
    body, message = REFUSED[case]
    settings = resolve(small(tiny, "fedavg"))
    before = {name: one.clone() for name, one in backbone_of(settings).vit.state_dict().items()}
    with pytest.raises(ScopeError, match=message):
        train(tiny, tmp_path / "out", client(tmp_path, body), **ONE_ROUND)
    after = dict(backbone_of(settings).vit.named_parameters())
    assert all(np.array_equal(one, before[name]) for name, one in after.items())
    assert not any(one.requires_grad for one in after.values())


def test_a_layer_that_is_added_to_a_whole_network_is_refused_too(tiny, tmp_path):
    idea = client(tmp_path, around_training("self.network.projector = torch.nn.Linear(2, 2)"))
    with pytest.raises(ScopeError, match=r"adds projector\.bias"):
        train(tiny, tmp_path / "out", idea, network="cnn", comm=1)


def test_a_parameter_that_the_client_trains_itself_is_let_through(tiny, tmp_path):
    body = """
def train(self, step, request, reply):
    self.scale = torch.nn.Parameter(torch.tensor(self.memory.get("scale", [1.0])).float())
    self.optimizer = torch.optim.SGD([self.scale], 0.01)
    super().train(step, request, reply)
    self.memory["scale"] = self.scale.detach().numpy()
def further_losses(self, features, labels):
    self.optimizer.zero_grad()
    (self.scale * features.detach()).square().mean().backward()
    self.optimizer.step()
    return {"scale": self.scale.sum()}
"""
    folder = train(tiny, tmp_path / "out", client(tmp_path, body))
    first, second = (event["scale"] for event in folder.events() if event["event"] == "train")
    assert 1 > first > second


@pytest.mark.slow
@pytest.mark.flower
def test_the_refusal_reaches_the_user_and_spoils_no_other_row_of_a_study(tiny, tmp_path, run):
    idea = client(tmp_path, on_start(f"{NORM}.requires_grad_(True).data.mul_(3)"))
    given = {key: value for key, value in tiny.items() if key != "private_blocks_count"}
    words = arguments(given | {"method": f"{idea},fedavg", "output_dir": tmp_path / "study"})
    done = command("benchmark", *words)
    assert done.returncode == 1 and "client unfreezes" in done.stdout, done.stdout + done.stderr
    (model,) = tmp_path.glob("study/runs/fedavg-*/model.safetensors")
    alone = run(method="fedavg", private_blocks_count=0)
    assert same(load_model(model)[0].shared, load_model(alone.model)[0].shared)
