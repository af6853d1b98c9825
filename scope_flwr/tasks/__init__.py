"""What a model answers for an image. A task is a head, a loss and scores that add up across sites.

These need no torch, for the server uses them. The losses are in training/losses.py.
"""

from scope_flwr.tasks.classification import Classification
from scope_flwr.tasks.multilabel import Multilabel
from scope_flwr.tasks.segmentation import Segmentation

TASKS: dict[str, Classification] = {
    "classification": Classification(),
    "multilabel": Multilabel(),
    "segmentation": Segmentation(),
}
