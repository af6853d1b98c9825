"""A stock app to compare with: Flower's FedAvg, PEFT's LoRA and a torchvision loader.

It uses nothing of scope-flwr. `data` holds train/<site>, val and test, each as <class>/<image>.
"""

import json
import time
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from transformers import AutoModelForImageClassification

client = ClientApp()
server = ServerApp()


def build(config: Any) -> Any:
    classes = len(list(Path(config["data"], "test").iterdir()))
    model = AutoModelForImageClassification.from_pretrained(config["model"], num_labels=classes)
    lora = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=r".*\.(query|value|q_proj|v_proj)",
        modules_to_save=["classifier"],
    )
    return get_peft_model(model, lora)


def loader(config: Any, folder: Path, trains: bool) -> DataLoader[Any]:
    size = (config["image_size"],) * 2
    steps = [transforms.Resize(size)]
    if trains:
        steps = [
            transforms.RandomResizedCrop(size, (0.7, 1)),
            transforms.ColorJitter(0.4, 0.4, 0.4, 0.4),
            transforms.RandomGrayscale(),
        ]
    steps += [
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    images = ImageFolder(folder, transforms.Compose(steps), allow_empty=True)
    return DataLoader(images, 32, shuffle=trains)


@client.train()
def train(message: Message, context: Context) -> Message:
    config: Any = context.run_config
    model = build(config).train()
    set_peft_model_state_dict(model, message.content.array_records["arrays"].to_torch_state_dict())
    site = sorted(Path(config["data"], "train").iterdir())[int(context.node_config["partition-id"])]
    optimizer = torch.optim.AdamW(
        [one for one in model.parameters() if one.requires_grad], config["lr"]
    )
    images = 0
    for pixels, labels in loader(config, site, trains=True):
        optimizer.zero_grad()
        model(pixel_values=pixels, labels=labels).loss.backward()
        optimizer.step()
        images += len(labels)
    arrays, metrics = (
        ArrayRecord(get_peft_model_state_dict(model)),
        MetricRecord({"num-examples": images}),
    )
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    config: Any = context.run_config
    torch.manual_seed(config["seed"])
    model = build(config).eval()
    start = ArrayRecord(get_peft_model_state_dict(model))
    rounds: list[tuple[float, ArrayRecord]] = []
    FedAvg(fraction_evaluate=0).start(
        grid,
        start,
        config["rounds"],
        evaluate_fn=lambda number, arrays: rounds.append((time.time(), arrays)),
    )

    def score(arrays: ArrayRecord, part: str) -> float:
        """Return the balanced accuracy."""
        set_peft_model_state_dict(model, arrays.to_torch_state_dict())
        with torch.no_grad():
            batches = loader(config, Path(config["data"], part), trains=False)
            pairs = [(model(pixel_values=x).logits.argmax(dim=1), y) for x, y in batches]
        answers, labels = map(torch.cat, zip(*pairs, strict=True))
        recalls = [(answers[labels == label] == label).float().mean() for label in labels.unique()]
        return torch.stack(recalls).mean().item()

    found: dict[str, Any] = {part: score(rounds[-1][1], part) for part in ("val", "test")}
    found["ended"] = time.time()
    if config["curve"]:  # After the clock has stopped. A shorter run would have had to score too.
        scoring = found["ended"] - rounds[-1][0]
        found["curve"] = [(at + scoring, score(arrays, "test")) for at, arrays in rounds[1:-1:2]]
    Path(config["output"]).write_text(json.dumps(found))
