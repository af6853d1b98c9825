"""The `scope-flwr deploy` commands that deal in keys and certificates."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console
from scope_flwr.deploy import membership
from scope_flwr.deploy.bundles import Bundle, write_bundles

Coordinator = Annotated[Path, typer.Argument(help="The coordinator's folder.")]
Name = Annotated[str, typer.Argument(help="The site's name.")]


def init(
    folder: Annotated[Path, typer.Argument(help="The new folder to write.")],
    sites: Annotated[str, typer.Option(help="The sites' names, as in a,b,c.")],
    host: Annotated[str, typer.Option(help="The name at which sites reach the coordinator.")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The coordinator's port.")] = 8000,
    keys: Annotated[
        Path | None, typer.Option(help="A folder with each site's NAME.pub, from `deploy key`.")
    ] = None,
) -> None:
    """Write the certificates, a bundle for each site, and the commands to run."""
    commands = write_bundles(folder, [name.strip() for name in sites.split(",")], host, port, keys)
    console().print(f"Wrote {folder}.\n\n{commands}")


def key(
    folder: Annotated[Path, typer.Argument(help="The new folder that will be this site's.")],
    name: Name,
) -> None:
    """At a site: make its own key, so that the private half never leaves it."""
    public = membership.make_key(folder, name)
    console().print(
        f"Send {public} to the coordinator, and copy the bundle that comes back into {folder}.\n"
        f"Its fingerprint is {membership.fingerprints([public])[0]}"
    )


def add_site(
    folder: Coordinator,
    name: Name,
    key: Annotated[Path | None, typer.Option(help="Its NAME.pub. Without it, one is made.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="For its bundle. Without it, ../sites/NAME.")
    ] = None,
) -> None:
    """Let a further site in, and write its bundle. The SuperLink may be running."""
    bundle = Bundle.open(folder, "coordinator")
    target = output or bundle.path.resolve().parent / "sites" / name
    public = membership.add_site(bundle, name, key, target)
    console().print(
        f"Give {target} to {name}. It can join the next run.\n"
        f"Each other site must first put {public} into its own peers folder.\n"
        f"Its fingerprint is {membership.fingerprints([public])[0]}"
    )


def remove_site(folder: Coordinator, name: Name) -> None:
    """Shut a site out, at once. A run that is under way goes on within its quorum."""
    membership.remove_site(Bundle.open(folder, "coordinator"), name)
    console().print(
        f"{name} is no longer a site. Earlier models still hold what it taught them, and so will "
        "any run that starts from one with init_from. Only a new run without init_from is free of "
        f"it. Each other site should delete its own peers/{name}.pub."
    )


def renew(
    folder: Coordinator,
    authority: Annotated[Path, typer.Option(help="The authority's folder, from `deploy init`.")],
) -> None:
    """Renew the coordinator's certificate. A running SuperLink takes it up."""
    bundle = Bundle.open(folder, "coordinator")
    with_authority = membership.renew(bundle, authority)
    console().print("The coordinator's certificate is renewed.")
    if with_authority:
        console().print(
            f"The authority's is renewed too. Each site must replace its ca.crt with "
            f"{bundle.authority} and start its node again, before its own copy ends."
        )
