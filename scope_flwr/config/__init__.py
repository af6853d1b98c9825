"""Settings: one typed schema for YAML, the command line and Flower's run config."""

from scope_flwr.config.library import dataset_source, method_entry, method_of, unread_settings
from scope_flwr.config.load import load_settings, read_arguments, resolve
from scope_flwr.config.schema import Settings

__all__ = [
    "Settings",
    "dataset_source",
    "load_settings",
    "method_entry",
    "method_of",
    "read_arguments",
    "resolve",
    "unread_settings",
]
