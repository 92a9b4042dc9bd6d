"""`earmark key`"""

import asyncio
from functools import partial

import click

from earmark.agents.errors import SetupError
from earmark.orchestrator.cli.options import gateway_store_option, json_option
from earmark.orchestrator.cli.stores import say_which
from earmark.orchestrator.cli.terminal import explained, plain, print_json, print_table, when
from earmark.orchestrator.gateway import create_key
from earmark.orchestrator.providers.gateway_headers import KEY_PREFIX
from earmark.orchestrator.store import keys, tenants
from earmark.orchestrator.store.store import Store


@click.group()
def command() -> None:
    """The keys with which clients reach a gateway."""


@command.command()
@click.argument("tenant")
@click.option("--run", metavar="ID", help="Bind the key to one run.")
@click.option("--feature", metavar="NAME", help="Bind the key to one feature, and so to its run cap.")
@gateway_store_option
def create(tenant: str, run: str | None, feature: str | None, store: str) -> None:
    """Print a new key for TENANT. It is shown this once."""
    tenant = tenant.strip()
    with explained():
        click.echo(asyncio.run(create_key(opened := Store(store), tenant, run=run, feature=feature)))
        say_which(opened)
        state = asyncio.run(opened._backend.read(lambda db, now: tenants.load(db, tenant, now)))
        if state.budget is None and not (run and state.run_cap is not None):
            how = f"`{tenants.how_to_set(tenant)}` on this store"
            click.echo(plain(f"{tenant} has no budget yet; give it one with {how}."), err=True)


@command.command("list")
@gateway_store_option
@json_option
def list_(store: str, json_output: bool) -> None:
    """Every key, by its id."""
    with explained():
        found = asyncio.run(Store(store)._backend.read(lambda db, _: keys.listed(db)))
    if json_output:
        print_json([key._asdict() for key in found])
    elif found:
        rows = [(k.id, k.tenant, k.run or "", k.feature or "", when(k.created), when(k.revoked)) for k in found]
        print_table(("id", "tenant", "run", "feature", "created", "revoked"), rows)
    else:
        click.echo("There are no keys yet; make one with `earmark key create TENANT`.")


@command.command()
@click.argument("key")
@gateway_store_option
def revoke(key: str, store: str) -> None:
    """Stop KEY from working, at once. Give its id, or the key itself."""
    key_id = key.strip().lower().removeprefix(KEY_PREFIX).partition("_")[0]
    with explained():
        asyncio.run((opened := Store(store))._backend.check_exists())
        if not asyncio.run(opened._backend.apply(partial(keys.revoke, key_id=key_id))):
            raise SetupError("No key here has that id; `earmark key list` shows them.")
    click.echo(f"Revoked {key_id}.")
    say_which(opened)
