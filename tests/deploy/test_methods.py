import shutil

import pytest

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.deploy import server
from scope_flwr.errors import ScopeError
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from tests.deploy.helpers import packet_of, step_of
from tests.helpers import same, tensors
from tests.methods.helpers import small

COMPANIONS = ["fedpall", "dualadapt", "arith", "transfed"]


def deploy(sites, method, /, **changes):
    given = small(sites.tiny, method) | {"sites": "a+b+c", "output_dir": sites.folder.path}
    del given["dataset"]
    return server.deploy(resolve(given | {"test_domain": None} | changes), None)


@pytest.mark.parametrize("method", COMPANIONS)
def test_a_deployment_gives_the_simulations_tensors(sites, tmp_path, method):
    unmixed = {"mix_min": 1, "mask_keep": 1} if method == "fedpall" else {}
    data, source = shutil.copytree(sites.images, tmp_path / "data"), {}
    if method == "dualadapt":
        source = {"dataset": shutil.copytree(f"{sites.tiny['dataset']}/grey", data / "grey")}
        for file in [*data.glob("[abc]/*/*"), *sites.images.glob("*/*/*")]:
            file.rename(file.parents[1] / file.name)
    elif method != "arith":  # so that the simulation sets no test images aside
        for site in list(data.iterdir()):
            shutil.move(shutil.move(site, tmp_path / "train"), site.mkdir() or site)
            shutil.copytree(f"{sites.tiny['dataset']}/grey", site / "test")
    deploy(sites, method, **source, **unmixed)
    own = {
        "dataset": data,
        "test_domain": None,
        "partition": "domain",
        "output_dir": tmp_path / "sim",
    }
    expected = simulate(resolve(small(sites.tiny, method) | own | unmixed))
    assert same(tensors(sites.folder), tensors(expected))
    assert same(tensors(RunFolder(tmp_path / "state/b/latest")), tensors(expected.site("b")))


def test_a_deployed_sites_mixing_does_not_come_from_the_seed(sites, tmp_path):
    mixed = []
    for name in ("first", "second"):
        sites.folder, sites.heard = RunFolder(tmp_path / name), []
        deploy(sites, "fedpall", comm=1)
        (reply,) = [r for site, ins, r in sites.heard if (site, step_of(ins)[0]) == ("a", "mix")]
        mixed.append(packet_of(reply).sections["mixed"])
    assert (mixed[0]["labels"] == mixed[1]["labels"]).all()
    assert (mixed[0]["features"] != mixed[1]["features"]).any(axis=1).all()


def test_a_new_site_joins_a_finished_run(sites, tmp_path):
    deploy(sites, "transfed", sites="a+b", join_rounds=2)
    before = tensors(RunFolder(tmp_path / "state/a/latest"))
    with pytest.raises(ScopeError, match="both sites= and late_sites="):
        sites.resume(sites="a+b+c")
    with pytest.raises(ScopeError, match="without cc"):
        sites.resume(sites="a+b+cc", late_sites="cc", join_timeout=0.1)
    assert sites.resume(sites="a+b+c", late_sites="c").result()["late_sites"] == ["c"]
    assert same(before, tensors(RunFolder(tmp_path / "state/a/latest")))
    assert scope_flwr.load(tmp_path / "state/c/latest").predict(sites.images / "c/down")
