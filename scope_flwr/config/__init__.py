"""Settings and methods: one declaration for YAML, the command line, Python and Flower."""

from scope_flwr.config.arguments import read_arguments
from scope_flwr.config.groups.data import NO_DATASET
from scope_flwr.config.groups.run import VIT
from scope_flwr.config.library import dataset_source
from scope_flwr.config.load import load_settings, resolve, stored_settings
from scope_flwr.config.registry import find_method, method_of
from scope_flwr.config.settings import PACE, PLACES, Settings

__all__ = [
    "NO_DATASET",
    "PACE",
    "PLACES",
    "VIT",
    "Settings",
    "dataset_source",
    "find_method",
    "load_settings",
    "method_of",
    "read_arguments",
    "resolve",
    "stored_settings",
]
