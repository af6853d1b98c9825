"""Small backbones and data sets, and the installed command."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import timm
import torch
from PIL import Image
from safetensors.numpy import load_file
from safetensors.torch import save_file

from scope_flwr.algorithms.start import starting_values
from scope_flwr.config import find_method, resolve
from scope_flwr.config.library import conf
from scope_flwr.data.images.decode import attempt
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.scans.views import decode_views
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.study import expand_study, read_study_arguments
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.network import Network
from scope_flwr.simulation.run import simulate
from scope_flwr.store.resume import reopen, resumed_settings

ROOT = Path(__file__).parent.parent
PER_IMAGE = Intensity(per_image=True)
COMMAND = [sys.executable, "-m", "scope_flwr"]
# The tuned recipe that both earlier releases had on the ViT. CHANGELOG.md lists it.
EARLIER_RECIPE = conf("by_epochs") | {"select_margin": 0, "blend_margin": 0}
# With these as well, a run trains as one of release 0.1.0 did. CHANGELOG.md says so.
FIRST_DEFAULTS = {"site_centring": False, "head_penalty": 0.3, "select_start": False}
FIRST_DEFAULTS |= {"calibrate": False, "flag_unfamiliar": False, "estimate_new_site": False}
FIRST_DEFAULTS |= {"even_batches": False, "reply_groups": None, "select_by": "accuracy"}
FIRST_DEFAULTS |= {"backbone_guesses": True, "check_labels": False}
TINTS = {"blue": (0, 0, 90), "green": (0, 90, 0), "grey": (30, 30, 30), "red": (90, 0, 0)}


def as_then(given):
    """Settings of an earlier release, with the defaults that its tuned recipe had."""
    if given.get("recipe") == "paper":
        return given
    method = given.get("method", "scope").partition(",")[0]
    kind = {"method": method} | {key: given[key] for key in ("network", "task") if key in given}
    on_vit = resolve(kind).network == "vit_adapters"
    earlier = EARLIER_RECIPE if on_vit else {"select_margin": 0}
    return {k: v for k, v in earlier.items() if k not in find_method(method).fixed} | given


def write_tiny_vit(folder, seed=0):
    arguments = {"embed_dim": 128, "depth": 6, "num_heads": 2, "patch_size": 8, "mlp_ratio": 1}
    torch.manual_seed(seed)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=16, **arguments)
    folder.mkdir(parents=True)
    save_file(vit.state_dict(), folder / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments}
    config["pretrained_cfg"] = {"mean": [0.5] * 3, "std": [0.5] * 3}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def picture(domain, label, rng):
    """A class is a brightness pattern, and a domain a tint."""
    pattern = np.zeros((16, 16, 1))
    pattern[[np.s_[::2], np.s_[:, ::2], np.s_[:0]][label]] = 120
    return (pattern + TINTS[domain] + rng.integers(0, 40, (16, 16, 3))).astype(np.uint8)


def write_domains(folder, counts=None):
    rng = np.random.default_rng(0)
    counts = counts or {"across": 10, "down": 10, "plain": 6}
    for domain in TINTS:
        for label, (name, count) in enumerate(counts.items()):
            (folder / domain / name).mkdir(parents=True)
            for number in range(count):
                path = folder / domain / name / f"{name}{number}.png"
                Image.fromarray(picture(domain, label, rng)).save(path)
    return folder


def random_values(layout, seed=0):
    """Far from the start, where B = 0 would hide any mistake in the experts."""
    rng = np.random.default_rng(seed)
    return {
        name: (value + rng.normal(0, 0.05, value.shape)).astype(np.float32)
        for name, value in starting_values(layout, 0).items()
    }


def random_network(settings, classes=3):
    network = Network(settings, classes, load_backbone(settings.model, settings.image_size)).eval()
    network.load(random_values(network.vit.layout))
    return network


def named_tensors(network):
    """For the oracle: the adapters, the rule and the head, with their gradients."""
    return network.vit.tensors() | dict(network.named_parameters())


def tensors(folder):
    return load_file(folder.model)


def same(first, second):
    return first.keys() == second.keys() and all(
        first[name].tobytes() == second[name].tobytes() for name in first
    )


def resume(folder, **changes):
    """Go on in this process."""
    reopen(folder, settings := resumed_settings(folder, changes))
    return simulate(settings, begun=True)


def arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def command(*words, **options):
    words = [*COMMAND, *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=900, **options)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def running(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if alive(process)]


def load_study(arguments):
    """The study that a command's `[FILE.yaml] [key=value ...]` describe."""
    return expand_study(read_study_arguments(arguments))


def decode_image(image, size, rule=PER_IMAGE):
    """One image as a model sees it, or the error that a user would be shown."""
    name = str(image) if isinstance(image, str | Path) else "The image"
    result = attempt(name, lambda: decode_views(image, size, rule).pixels)
    if isinstance(result, ScopeError):
        raise result
    return result
