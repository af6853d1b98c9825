"""`scope-flwr cost`: what a client uploads."""

from pathlib import Path

from scope_flwr.api.output import console
from scope_flwr.api.terminal_table import print_table
from scope_flwr.cli.common import SettingArguments
from scope_flwr.config import load_settings, read_arguments
from scope_flwr.config.extensions import code_named_by
from scope_flwr.errors import ScopeError
from scope_flwr.migrations import as_stored


def cost(arguments: SettingArguments = None) -> None:
    """Count the values that one client uploads. Needs neither weights nor data."""
    _refuse_stored_code(arguments or [])
    settings = load_settings(arguments or [])
    if settings.num_classes is None:
        raise ScopeError("The head's size depends on the classes: add num_classes=N.")
    from scope_flwr.experiments.scope_traffic import worked_out

    if (uploads := worked_out(settings, settings.num_classes)) is None:
        from scope_flwr.experiments.traffic import count_uploads

        uploads = count_uploads(settings, settings.num_classes)
    title = f"One client's upload: {settings.network_name}, {settings.num_classes} classes"
    rows = []

    def add(label: str, values: int) -> None:
        need = uploads.needs.get(label.lower())
        size = values * (8 if settings.secure_aggregation else 4) / 1e6
        rows.append([label, f"{values:,}", f"{size:.2f}", need.value if need else ""])

    parts = dict(uploads.each_round)
    rule = parts.pop("rule", 0)
    for part, values in parts.items():
        add(part.capitalize(), values)
    if rule:
        add("A round, as the paper counts it", sum(parts.values()))
        add("Rule (u, v)", rule)
    add("Total a round", sum(uploads.each_round.values()))
    total = len(rows) - 1
    if uploads.each_image:
        add("And a round, for each training image", uploads.each_image)
    add("Once, at set-up", uploads.setup)
    if uploads.at_end:
        add("Once, at the end", uploads.at_end)
    console().print(title)
    print_table(console(), ["Part", "Values", "MB", "Server needs"], rows, words=[3], bold=[total])
    if uploads.flops:
        console().print(
            f"Its work in one pass is {uploads.flops / 1e9:.3g} GFLOPs for each image of "
            f"{settings.image_size} px, with a multiplication and an addition counted as two."
        )


def _refuse_stored_code(arguments: list[str]) -> None:
    """A run's folder may be a stranger's, so only the user's own words can name code to run."""
    stored = [word for word in arguments if Path(word).name == "settings.yaml"]
    from_run = as_stored(read_arguments(stored))
    from_user = read_arguments([word for word in arguments if word not in stored])
    if named := [
        f"{key}={from_run[key]}" for key in code_named_by(from_run) if key not in from_user
    ]:
        raise ScopeError(
            f"{stored[0]} names code, which counting would run. If you trust that code, add "
            f"this to the command: {' '.join(named)}"
        )
