"""Have release 0.1.0 write what its users store. The tests in this folder open it.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python make_0_1_0.py /fixtures OUT.tar.xz

The working folder's path ends up inside the files, so give one that names nothing. This script
calls that release's own modules, and does not run against later ones.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from threading import Lock
from types import SimpleNamespace
from unittest import mock

import numpy as np
import timm
import torch
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from PIL import Image
from safetensors.torch import save_file
from scope_flwr.federation.simulation import simulate

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.deploy import node, server
from scope_flwr.deploy.bundles import write_bundles
from scope_flwr.federation.exchanges import Exchanges

ROOT, TARGET = Path(sys.argv[1]), Path(sys.argv[2]).absolute()
COMMON = {"dataset": "data", "image_size": 16, "comm": 3, "batch_size": 8, "device": "cpu"}
VIT = {"model": "vit", "adapter_blocks": "1+3", "num_experts": 3, "expert_rank": 1}
SMALL = {"network_width": 4, "network_depth": 1, "head_width": 8, "validate_every": 1}
UNSEEN = {"test_domain": "grey"}
RUNS = {
    "scope": VIT | UNSEEN,
    "scope_paper": VIT
    | UNSEEN
    | {"recipe": "paper", "private_blocks_count": 1, "local_epochs": 2, "lr": 0.02},
    "fedavg": VIT | UNSEEN | {"method": "fedavg", "adapter_blocks": "2"},
    "fedpall": SMALL | {"method": "fedpall"},
    "dualadapt": SMALL | {"method": "dualadapt", "source_domain": "grey", "pca_dim": 4},
    "arith": SMALL | UNSEEN | {"method": "arith", "local_steps": 3},
    "arith_on_vit": VIT
    | UNSEEN
    | {"method": "arith", "network": "vit_adapters", "adapter_blocks": "2"},
    "transfed": SMALL | {"method": "transfed", "num_clients": 3, "embedding_size": 4},
}
STUDY = COMMON | VIT | UNSEEN | {"method": "scope,frozen", "comm": 1, "output_dir": "study"}
DEPLOYED = {"sites": "blue+red", "image_size": 16, "comm": 3, "batch_size": 8} | VIT


class PowerCut(BaseException):
    pass


def write_inputs():
    arguments = {"embed_dim": 64, "depth": 3, "num_heads": 1, "patch_size": 4, "mlp_ratio": 0.5}
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=16, num_classes=0, **arguments)
    Path("vit").mkdir()
    save_file({k: v.half() for k, v in vit.state_dict().items()}, "vit/model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments}
    Path("vit/config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    patterns = {"across": np.s_[::2], "down": np.s_[:, ::2], "plain": np.s_[:0]}
    for domain, tint in {"blue": (0, 0, 90), "grey": (30, 30, 30), "red": (90, 0, 0)}.items():
        for name, stripes in patterns.items():
            Path("data", domain, name).mkdir(parents=True)
            for number in range(14):
                pixels = tint + 10 * rng.integers(0, 6, (16, 16, 3))
                pixels[stripes] += 60
                Image.fromarray(pixels.astype(np.uint8)).save(f"data/{domain}/{name}/{number}.png")


def cut_in_round_3(start):
    """The sites have trained, and the server has not stored it."""
    do = Exchanges.do

    def fatal(self, index):
        do(self, index)
        if self._strategy.steps[index][:2] == ("train", 3):
            raise PowerCut

    with mock.patch.object(Exchanges, "do", fatal):
        try:
            start()
        except PowerCut:
            return
    raise AssertionError("the run was not cut")


def deploy(folder):
    turn, sites = Lock(), DEPLOYED["sites"].split("+")

    def send(number, ins, timeout, remind):
        name = sites[number]
        config = {"name": name, "data": f"data/{name}", "state": f"{folder}/{name}", "model": "vit"}
        with turn:
            content = fitres_to_recorddict(node.answer(ins, config | {"device": "cpu"}), False)
        return SimpleNamespace(has_error=lambda: False, content=content)

    post = SimpleNamespace(nodes=lambda: [0, 1], send=send)
    with mock.patch.object(server, "Post", lambda grid, pause: post):
        server.deploy(resolve(DEPLOYED | {"output_dir": f"{folder}/run"}), None)


def command(*words):
    subprocess.run([sys.executable, "-m", "scope_flwr", *words], check=True)


def answers(folder, images="data/grey", **options):
    found = scope_flwr.load(folder, **options).predict(images)
    return [[round(value, 6) for value in own.probabilities.values()] for own in found]


def main():
    ROOT.mkdir()
    os.chdir(ROOT)
    os.environ["SCOPE_FLWR_CACHE"] = str(ROOT / "cache")
    write_inputs()
    predictions = {}
    for name, own in RUNS.items():
        given = COMMON | own
        folder = simulate(resolve(given | {"output_dir": f"finished/{name}"}))
        cut = resolve(given | {"output_dir": f"interrupted/{name}"})
        cut_in_round_3(lambda cut=cut: simulate(cut))
        site = None if "test_domain" in own else next(iter(folder.result()["clients"]))
        predictions[f"finished/{name}"] = {"site": site, "answers": answers(folder.path, site=site)}
    deploy("deployed/finished")
    cut_in_round_3(lambda: deploy("deployed/interrupted"))
    command("export", "finished/scope", "export")
    command("export", "finished/scope", "export_adapted", "--adapt", "data/grey")
    for name in ("export", "export_adapted", "deployed/finished/red/latest"):
        predictions[name] = {"site": None, "answers": answers(name)}
    few = {n: answers(n, "data/grey/down", site=own["site"]) for n, own in predictions.items()}
    TARGET.with_name("few_images.json").write_text(json.dumps(few))
    command("benchmark", *(f"{key}={value}" for key, value in STUDY.items()))
    write_bundles(Path("federation"), ["a", "b", "c"], "127.0.0.1", 8000)
    facts = {"runs": {name: COMMON | own for name, own in RUNS.items()}, "study": STUDY}
    Path("expected.json").write_text(json.dumps(facts | {"predictions": predictions}))

    def wanted(member):
        path = Path(member.name)
        if path.suffix in (".key", ".pem", ".crt", ".pub", ".log", ".lock"):
            return None
        if {"cache", "tensorboard", "logs", ".claims", ".lock"} & set(path.parts):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(TARGET, "w:xz", preset=9) as archive:
        archive.add(".", filter=wanted)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
