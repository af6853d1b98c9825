"""`scope-flwr cost`: what a client uploads."""

from rich.table import Column, Table

from scope_flwr.api.output import console
from scope_flwr.cli.common import SettingArguments
from scope_flwr.config import load_settings
from scope_flwr.errors import ScopeError
from scope_flwr.protocol.message import Need


def cost(arguments: SettingArguments = None) -> None:
    """Count the values that one client uploads. Needs neither weights nor data."""
    settings = load_settings(arguments or [])
    if settings.num_classes is None:
        raise ScopeError("The head's size depends on the classes: add num_classes=N.")
    from scope_flwr.experiments.scope_traffic import worked_out

    if (uploads := worked_out(settings, settings.num_classes)) is None:
        from scope_flwr.experiments.traffic import count_uploads

        uploads = count_uploads(settings, settings.num_classes)
    title = f"One client's upload: {settings.network_name}, {settings.num_classes} classes"
    table = Table(
        "Part", Column("Values", justify="right"), Column("MB", justify="right"), "Server needs"
    )

    def add(label: str, values: int, last: bool = False) -> None:
        need = uploads.needs.get(label.lower())
        need = need and (Need.SUM if settings.is_protected else need)
        table.add_row(
            label,
            f"{values:,}",
            f"{values * (8 if settings.secure_aggregation else 4) / 1e6:.2f}",
            need.value if need else "",
            end_section=last,
        )

    parts = dict(uploads.each_round)
    rule = parts.pop("rule", 0)
    for part, values in parts.items():
        add(part.capitalize(), values)
    if rule:
        add("A round, as the paper counts it", sum(parts.values()))
        add("Rule (u, v)", rule)
    add("Total a round", sum(uploads.each_round.values()), last=True)
    if uploads.each_image:
        add("And a round, for each training image", uploads.each_image, last=True)
    add("Once, at set-up", uploads.setup)
    if uploads.at_end:
        add("Once, at the end", uploads.at_end)
    console().print(title)
    console().print(table)
    if uploads.flops:
        console().print(
            f"Its work in one pass is {uploads.flops / 1e9:.3g} GFLOPs for each image of "
            f"{settings.image_size} px, with a multiplication and an addition counted as two."
        )
