"""`scope-flwr fetch`: download what a run needs, for machines with no network."""

from scope_flwr.api.output import console
from scope_flwr.cli.common import SettingArguments
from scope_flwr.config import load_settings
from scope_flwr.federation.plan import catalog_of, check_backbone


def fetch(arguments: SettingArguments = None) -> None:
    """Download the weights and the data that a run with these settings needs."""
    from huggingface_hub import constants

    settings = load_settings(arguments or [])
    out = console()
    check_backbone(settings)
    out.print(f"Network {settings.network_name}: ready")
    out.print(f"Data {settings.dataset}: ready, {len(catalog_of(settings).samples):,} images")
    out.print(f"Downloads are kept in {constants.HF_HUB_CACHE}; HF_HOME moves them.")
