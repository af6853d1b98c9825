"""The parts of `load_backbone`: from a checkpoint's files to one of timm's ViTs."""

from torch import Tensor

State = dict[str, Tensor]
