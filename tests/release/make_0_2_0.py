"""Have release 0.2.0 write what its users store. test_stored_0_2_0.py opens it.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python make_0_2_0.py /fixtures 0.2.0.tar.xz

The working folder's path ends up inside the files, so give one that names nothing. This script
calls that release's own modules, and does not run against later ones.
"""

import json
import os
import shutil
import struct
import sys
import tarfile
import zlib
from pathlib import Path
from threading import Lock
from types import SimpleNamespace
from unittest import mock

import numpy as np
import timm
import torch
import typer.main
from PIL import Image
from pydicom import Dataset, uid
from safetensors.torch import save_file
from scope_flwr.federation.simulation import simulate

import scope_flwr
from scope_flwr.cli.main import app
from scope_flwr.config import resolve
from scope_flwr.config.library import names
from scope_flwr.deploy import node, server
from scope_flwr.deploy.bundles import Bundle, remember_coordinator, write_bundles
from scope_flwr.deploy.evaluation import SiteEvaluation
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.federation.exchanges import Exchanges
from scope_flwr.files import write_json
from scope_flwr.flower.messages import reply_content

ROOT, TARGET = Path(sys.argv[1]), Path(sys.argv[2]).absolute()
TRAINING = {"model": "vit", "image_size": 16, "comm": 3, "batch_size": 8}
# A router is most of an adapter's bytes. That of one expert never moves, and so packs to nothing.
TRAINING |= {"adapter_blocks": "1+3", "num_experts": 1, "expert_rank": 1, "weight_decay": 0}
TWO_EXPERTS = {"num_experts": 2}
ONE_ADAPTER = {"adapter_blocks": "3"}  # for runs whose noise moves every weight
COMMON = TRAINING | {"dataset": "data", "test_domain": "grey", "device": "cpu"}
RUNS = {
    "scope": TWO_EXPERTS,
    "fedavg": {"method": "fedavg"},
    "secure": {"secure_aggregation": True},
    "private": ONE_ADAPTER | {"dp_epsilon": 8},
    "segmentation": {"task": "segmentation", "dataset": "scenes", "decoder_width": 4},
    "multilabel": {"task": "multilabel", "dataset": "findings"},
    "dicom": {"dataset": "dicom"},
    "high_bit": {"dataset": "high_bit"},
    "high_bit_colour": {"dataset": "high_bit_colour"},
    "own_method": {"method": "method/pulled.yaml"},
}
EXPORTS = {
    "plain": ("scope", {}),
    "adapted": ("scope", {"adapt": "data/grey"}),
    "onnx": ("scope", {"onnx": True, "library": False}),
    "adapted_onnx": ("secure", {"adapt": "data/grey", "onnx": True}),
    "threshold": ("dicom", {"sensitivity": 0.5}),
    "segmentation": ("segmentation", {}),
    "multilabel": ("multilabel", {}),
}
STUDY = COMMON | {"method": ["scope", "fedavg", "frozen"], "comm": 1, "output_dir": "study"}
SITES = ["blue", "green", "red"]
DEPLOYMENTS = {  # the run's settings, and the lines that each site adds to its node config
    "clear": (TWO_EXPERTS, ""),
    "private": (
        ONE_ADAPTER | {"secure_aggregation": True, "dp_epsilon": 4},
        "require_secure_aggregation = true\nprivacy_budget = 6.0\n",
    ),
}
TINTS = {"blue": (0, 0, 90), "green": (0, 90, 0), "grey": (30, 30, 30), "red": (90, 0, 0)}
STRIPES = {"across": np.s_[::2], "down": np.s_[:, ::2], "plain": np.s_[:0]}
METHOD = """\
extends: fedavg
client: pulled:PulledClient
settings:
  pull_weight:
    default: 0.01
    at_least: 0
    help: How strongly the features are pulled towards 0
"""
CLIENT = """\
from scope_flwr.clients import FedAvgClient


class PulledClient(FedAvgClient):
    def further_losses(self, features, labels):
        return {"pull": self.settings.pull_weight * features.square().mean()}
"""


class PowerCut(BaseException):
    pass


def placed(*parts):
    (path := Path(*parts)).parent.mkdir(parents=True, exist_ok=True)
    return path


def save(pixels, *parts):
    Image.fromarray(pixels.astype(np.uint8)).save(placed(*parts))


def write_backbone():
    arguments = {"embed_dim": 64, "depth": 3, "num_heads": 1, "patch_size": 4, "mlp_ratio": 0.5}
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=16, num_classes=0, **arguments)
    save_file({k: v.half() for k, v in vit.state_dict().items()}, placed("vit/model.safetensors"))
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments}
    config["pretrained_cfg"] = {"mean": [0.5] * 3, "std": [0.5] * 3}
    Path("vit/config.json").write_text(json.dumps(config))


def write_classes(rng):
    """One site has only four images of one class."""
    for domain, tint in TINTS.items():
        for name, stripes in STRIPES.items():
            for number in range(4 if (domain, name) == ("red", "plain") else 14):
                pixels = tint + 20 * rng.integers(0, 3, (16, 16, 1))
                pixels[stripes] += 60
                save(pixels, "data", domain, name, f"{number}.png")


def write_scenes(rng):
    for domain, tint in TINTS.items():
        for number in range(10):
            mask, (y, x) = np.zeros((16, 16), int), rng.integers(0, 8, 2)
            mask[y : y + rng.integers(5, 9), x : x + rng.integers(5, 9)] = 1
            pixels = tint + 120 * mask[..., None] + 20 * rng.integers(0, 2, (16, 16, 1))
            save(pixels, "scenes", domain, f"images/{number}.png")
            save(255 * mask, "scenes", domain, f"masks/{number}.png")


def write_findings(rng):
    """A finding is a colour in a corner of its own. A blank cell says that nobody looked."""
    for domain, tint in TINTS.items():
        rows = ["path,spot,streak,stain"]
        for number in range(20):
            pixels = np.array(tint) // 2 + 20 * rng.integers(0, 2, (16, 16, 1))
            cells = (rng.random(3) < 0.45).astype(int).tolist()
            for place in np.flatnonzero(cells):
                y, x = divmod(8 * place, 16)
                pixels[y * 8 : y * 8 + 8, x : x + 8, place] += 160
            save(pixels, "findings", domain, f"{number}.png")
            said = [*cells[:2], "" if number % 7 == 3 else cells[2]]
            rows.append(",".join(map(str, [f"{number}.png", *said])))
        Path("findings", domain, "labels.csv").write_text("\n".join(rows))


def write_scans(rng):
    """Sites whose scanners differ a little in brightness, and in the window that they state."""
    for shift, domain in enumerate(TINTS):
        for name in ("across", "down"):
            for number in range(8):
                values = 900 + 20 * shift + 30 * rng.integers(0, 3, (16, 16))
                values[STRIPES[name]] += 150
                values, stem = values.astype(np.uint16), f"{domain}/{name}/{number}"
                write_dicom(placed(f"dicom/{stem}.dcm"), values, 40 + 5 * shift)
                Image.fromarray(values).save(placed(f"high_bit/{stem}.png"))
                colours = values[..., None] * np.array([3, 2, 1])
                write_16_bit_colour(placed(f"high_bit_colour/{stem}.png"), colours)


def write_dicom(path, values, centre):
    data = Dataset()
    data.SOPClassUID, data.SOPInstanceUID = uid.CTImageStorage, uid.generate_uid(None)
    data.Modality, data.PatientID = "CT", "-".join(path.with_suffix("").parts[1:])
    data.set_pixel_data(values, "MONOCHROME2", 12, generate_instance_uid=False)
    data.RescaleSlope, data.RescaleIntercept = 1, -1024
    data.WindowCenter, data.WindowWidth = centre, 400
    data.save_as(path, enforce_file_format=True)


def write_16_bit_colour(path, values):
    """Pillow cannot."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    chunks = map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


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


def deploy(folder, settings, policy):
    """The real server, and real nodes with their bundles, with only Flower's post left out."""
    write_bundles(folder, SITES, "127.0.0.1", 8000)
    turn, bundles = Lock(), [Bundle.open(folder / "sites" / name, "site") for name in SITES]
    for bundle in bundles:
        with (bundle.path / "node.toml").open("a") as file:
            file.write(f'model = "../../../../../vit"\ndevice = "cpu"\n{policy}')

    def send(number, ins, timeout, remind):
        bundle, data = bundles[number], {"data": str(ROOT / "data" / SITES[number])}
        with turn:
            config = NodeConfig.read(bundle.path / "node.toml", data)
            content = reply_content(node.answer_as(ins, config, bundle))
        return SimpleNamespace(has_error=lambda: False, content=content)

    mailbox = SimpleNamespace(nodes=lambda: [0, 1, 2], send=send)
    given = TRAINING | settings | {"sites": "+".join(SITES), "output_dir": f"{folder}/run"}
    try:
        with mock.patch.object(server, "Mailbox", lambda grid, pause: mailbox):
            run = server.deploy(resolve(given), None)
    finally:
        coordinator = Bundle.open(folder / "coordinator", "coordinator")
        remember_coordinator(SimpleNamespace(path=folder / "run"), coordinator)
    if not policy:
        found = SiteEvaluation(run, SITES, None, None).do(mailbox)
        write_json(run.path / "evaluation.json", found.as_json(), flat_lists=True)


def answers(folder, dataset):
    """For the held-out site's images: one list of probabilities, or of a mask's pixels, each."""
    images = f"{dataset}/grey/images" if dataset == "scenes" else f"{dataset}/grey"
    found = {"images": images}
    for key, options in {"unadapted": {"adapt": False}, "default": {}}.items():
        predictions = scope_flwr.load(folder, **options).predict(images)
        found[key] = [
            one.mask.ravel().tolist()
            if dataset == "scenes"
            else [round(value, 6) for value in one.probabilities.values()]
            for one in predictions
        ]
    return found


def commands(group):
    found = {}
    for name, own in group.commands.items():
        if hasattr(own, "commands"):
            found |= {f"{name} {key}": value for key, value in commands(own).items()}
        else:
            found[name] = [
                {"names": p.opts + p.secondary_opts, "required": p.required, "default": p.default}
                for p in own.params
            ]
    return found


def interface():
    by_recipe = {
        f"{method} {recipe}": resolve({"method": method, "recipe": recipe}).as_dict()
        for method in names("methods")
        for recipe in ("tuned", "paper")
    }
    return {"commands": commands(typer.main.get_command(app)), "settings": by_recipe}


def without_source_lines(path):
    """The exporter notes in each node which file made it. No runtime reads that."""
    import onnx

    model = onnx.load(path)
    for own in model.graph.node:
        del own.metadata_props[:]
    onnx.save(model, path)


def wanted(member):
    path = Path(member.name)
    if path.suffix in (".key", ".log", ".lock", ".html"):
        return None
    if {"cache", "tensorboard", "logs", ".claims", ".lock", "__pycache__"} & set(path.parts):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    assert scope_flwr.__version__ == "0.2.0"
    ROOT.mkdir()
    os.chdir(ROOT)
    os.environ["SCOPE_FLWR_CACHE"] = str(ROOT / "cache")
    write_backbone()
    for write in (write_classes, write_scenes, write_findings, write_scans):
        write(np.random.default_rng(0))
    placed("method/pulled.yaml").write_text(METHOD)
    placed("method/pulled.py").write_text(CLIENT)

    runs, predictions = {name: COMMON | own for name, own in RUNS.items()}, {}
    for name, given in runs.items():
        simulate(resolve(given | {"output_dir": f"finished/{name}"}))
        cut = resolve(given | {"output_dir": f"interrupted/{name}"})
        cut_in_round_3(lambda cut=cut: simulate(cut))
        predictions[f"finished/{name}"] = answers(f"finished/{name}", given["dataset"])
    for name, (run, options) in EXPORTS.items():
        scope_flwr.export(f"finished/{run}", folder := f"exports/{name}", **options)
        predictions[folder] = answers(folder, runs[run]["dataset"])
    for path in Path("exports").glob("*/model.onnx"):
        without_source_lines(path)
    for name in ("scope", "segmentation", "multilabel"):
        images = f"{runs[name]['dataset']}/grey"
        scope_flwr.evaluate(f"finished/{name}", images, output=f"evaluations/{name}", adapt=False)
    for name, own in DEPLOYMENTS.items():
        deploy(folder := Path("deployed", name, "finished"), *own)
        cut_in_round_3(lambda at=folder, own=own: deploy(at.with_name("interrupted"), *own))
        for model in (f"{folder}/run", f"{folder}/sites/red/state/latest"):
            predictions[model] = answers(model, "data")
    assert not scope_flwr.study(**STUDY).failed

    facts = {"runs": runs, "study": STUDY, "predictions": predictions, "interface": interface()}
    Path("expected.json").write_text(json.dumps(facts))
    with tarfile.open(TARGET, "w:xz", preset=9) as archive:
        archive.add(".", filter=wanted)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
