import numpy as np
import pytest
import torch
from timm.models.focalnet import FocalModulation as TimmModulation

from scope_flwr.config import resolve
from scope_flwr.models.encoders import InitialWeights
from scope_flwr.models.focalnet import FocalModulation
from scope_flwr.store.folder import RunFolder
from scope_flwr.strategies.context import RunContext
from scope_flwr.strategies.replies import Reply
from scope_flwr.strategies.transfed import TransFedStrategy, projection_loss
from scope_flwr.training.server_optimizer import ServerOptimizer
from scope_flwr.wire import Packet, Step
from tests.helpers import same, tensors
from tests.methods.helpers import train

COUNTS = {"a": 10, "b": 30, "c": 5}
PLAIN = {"server_optimizer": "sgd", "server_momentum": 0, "server_weight_decay": 0}


def server_of(**changes):
    given = {"method": "transfed", "network_width": 4, "embedding_size": 6, "device": "cpu"}
    task = RunContext(resolve(given | changes), COUNTS, ["x", "y"], InitialWeights())
    return TransFedStrategy(task, lambda event: None)


def one_round(server, noise):
    """Sites a and b answer. Returns what they sent back."""
    rng, step, replies = np.random.default_rng(0), Step("train", 1), []
    for site in "ab":
        sent = server.ask(step, site).sections["model"]
        own = {k: v + noise * rng.standard_normal(v.shape, np.float32) for k, v in sent.items()}
        replies.append(Reply(site, COUNTS[site], Packet({"model": own}, {"losses": {"loss": 0}})))
    server.learn(step, replies)
    return [reply.packet.sections["model"] for reply in replies]


def test_focal_modulation_is_timms():
    ours, theirs = FocalModulation(8), TimmModulation(8, focal_window=3, focal_level=2)
    parts = (ours.query, ours.context, ours.gates)
    with torch.no_grad():
        theirs.f.weight.copy_(torch.cat([own.weight for own in parts])[..., None, None])
        theirs.f.bias.copy_(torch.cat([own.bias for own in parts]))
        for conv, linear in ((theirs.h, ours.modulator), (theirs.proj, ours.out)):
            conv.weight.copy_(linear.weight[..., None, None])
            conv.bias.copy_(linear.bias)
        for layers, level in zip(theirs.focal_layers, ours.levels, strict=True):
            layers[0].weight.copy_(level.weight)
        x = torch.randn(2, 5, 6, 8)
        torch.testing.assert_close(ours(x), theirs(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        for name, own in ours.named_parameters():
            if name.endswith("bias") or name.startswith("gates"):
                own.zero_()
        assert not ours(x).any()


def test_the_step_is_the_jacobian_product_and_lowers_the_loss():
    server, before = server_of(server_lr=0.01, server_epochs=1, **PLAIN), server_of()
    trained, generator = one_round(server, noise=0.1), before.generator
    embeddings = torch.tensor(before._embeddings(before.latest), requires_grad=True)
    for row, own, share in zip(embeddings, trained, (0.25, 0.75), strict=False):
        out = generator(row)
        deltas = [share * (out[name].detach() - torch.tensor(own[name])) for name in out]
        torch.autograd.backward(list(out.values()), deltas)
    found = server.latest.sections
    for name, own in generator.named_parameters():
        np.testing.assert_allclose(
            found["generator"][name], (own - 0.01 * own.grad).detach(), atol=1e-6
        )
    moved = (embeddings - 0.01 * embeddings.grad).detach()
    np.testing.assert_allclose(found["embeddings"]["all"], moved, atol=1e-6)
    assert not embeddings.grad[2].any()

    shares = np.array([0.25, 0.75])
    after = projection_loss(server._generator_of(server.latest), list(moved[:2]), trained, shares)
    assert after < projection_loss(generator, list(embeddings[:2]), trained, shares)
    shared = "head.weight"
    mean = 0.25 * trained[0][shared] + 0.75 * trained[1][shared]
    np.testing.assert_allclose(server.latest.model[shared], mean, atol=1e-6)


def test_more_server_steps_bring_the_generated_matrices_nearer():
    def distance(steps):
        server = server_of(server_epochs=steps)
        trained = one_round(server, noise=0.1)
        generated = [server.model_for(server.latest, site) for site in "ab"]
        pairs = zip(generated, trained, strict=True)
        return sum(np.square(a[k] - b[k]).sum() for a, b in pairs for k in server._generated)

    assert distance(30) < distance(10) < distance(1)


def test_no_change_at_the_sites_moves_nothing_unless_weights_decay():
    still, decaying = server_of(**PLAIN), server_of(**PLAIN | {"server_weight_decay": 0.1})
    for server in (still, decaying):
        one_round(server, noise=0)
        for part in ("generator", "embeddings"):
            assert same(server.latest.sections[part], server._start[part]) == (server is still)


def test_a_lookup_table_is_vanilla_t():
    table, target = torch.zeros(2, 2, requires_grad=True), np.float32([[1, 2], [3, 4]])
    loss = projection_loss(lambda own: {"p": own}, [table], [{"p": target}], np.array([0.25]))
    ServerOptimizer({"table": table}, {}, "sgd", lr=4).descend(loss)
    np.testing.assert_allclose(table.detach(), target)


def test_equal_embeddings_and_the_size_of_a_message():
    server, large = server_of(), server_of(embedding_size=64)
    assert not same(*(server.model_for(server.latest, site) for site in "ab"))
    server._start["embeddings"]["all"][1] = server._start["embeddings"]["all"][0]
    assert same(*(server.model_for(server.latest, site) for site in "ab"))
    sizes = {own.ask(Step("train", 1), "a").values for own in (server, large)}
    assert sizes == {sum(own.size for own in server.network.start.values())}


def test_a_late_site_fits_only_its_embedding(tiny, tmp_path):
    def models(rounds):
        folder = train(
            tiny, tmp_path / str(rounds), "transfed", late_sites="client-2", join_rounds=rounds
        )
        assert all("client-2" not in event.get("sites", {}) for event in folder.events())
        return [tensors(RunFolder(own)) for own in sorted(folder.path.glob("sites/*"))]

    short, long = models(1), models(3)
    assert same(short[0], long[0]) and same(short[2], long[2])
    moved = {name.split(".")[-2] for name, own in short[1].items() if (own != long[1][name]).any()}
    assert moved == {"query", "context", "modulator"}


@pytest.mark.parametrize(
    ("method", "changes", "private"),
    [
        ("vanilla_t", {}, {"query.weight", "context.weight", "modulator.weight"}),
        ("fedper", {}, {"head.weight", "head.bias"}),
        (
            "fedbn",
            {},
            {
                f"{n}.{k}"
                for n in (1, 4, 5)
                for k in ("weight", "bias", "running_mean", "running_var")
            },
        ),
        ("fedprox", {}, set()),
    ],
)
def test_what_a_baseline_keeps_private(tiny, tmp_path, method, changes, private):
    folder = train(tiny, tmp_path, method, **changes)
    first, second, *_ = (tensors(RunFolder(own)) for own in sorted(tmp_path.glob("sites/*")))
    weights = (name for name in first if name.startswith("shared/"))
    differing = {name for name in weights if (first[name] != second[name]).any()}
    assert {".".join(name.removeprefix("shared/").split(".")[-2:]) for name in differing} == private
    assert not differing & tensors(folder).keys()


def test_fedprox_without_its_pull_and_one_local_site_are_fedavg(tiny, tmp_path):
    def model(method, **changes):
        options = {"recipe_of": "fedpall", "source_domains": "red"} | changes
        folder = train(tiny, tmp_path / f"{method}{changes}", method, **options)
        return tensors(folder.site("red"))

    plain = model("fedavg")
    assert same(plain, model("fedprox", prox_mu=0)) and same(plain, model("local"))
    assert not same(plain, model("fedprox", prox_mu=1))
