"""`earmark tenant`"""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from earmark.agents.errors import SetupError
from earmark.orchestrator.cli.options import json_option, store_option
from earmark.orchestrator.cli.terminal import explained, money, print_json, print_table
from earmark.orchestrator.store.store import Store
from earmark.orchestrator.store.tenants import PERIODS, Tenant


@click.group()
def command() -> None:
    """Budgets for each day, month or lifetime, shared by every process on a store."""


@command.command("set")
@click.argument("name")
@click.option("--budget", metavar="USD", help="For each period.")
@click.option("--period", type=click.Choice(PERIODS, case_sensitive=False), help="In UTC. A new tenant's is a month.")
@click.option("--run-cap", metavar="USD", help="The largest envelope of one run.")
@click.option("--feature-cap", metavar="FEATURE=USD", multiple=True, help="The run cap of one feature.")
@click.option("--agent-cap", metavar="USD", help="At a gateway: the most that one agent of a run may spend.")
@click.option("--call-cap", metavar="USD", help="At a gateway: the largest hold of one call.")
@store_option
@json_option
def set_(name: str, store: str, json_output: bool, feature_cap: Sequence[str], **given: Any) -> None:
    """Create or change a tenant. What you leave out stays as it is, and `none` removes a limit."""
    with explained():
        settings: Any = {key: _limit(value) for key, value in given.items() if value is not None}
        pairs = [pair.rpartition("=") for pair in feature_cap]
        if not all(equals for _, equals, _ in pairs):
            raise SetupError("--feature-cap takes a feature and an amount, like report=2.50.")
        caps = {feature.strip(): _limit(amount) for feature, _, amount in pairs}
        tenant = asyncio.run(Store(store).set_tenant(name.strip(), feature_caps=caps, **settings))
    _print_one(tenant, json_output)


@command.command("list")
@store_option
@json_option
def list_(store: str, json_output: bool) -> None:
    """Every tenant, with its spend against its budget."""
    with explained():
        tenants = asyncio.run(Store(store).tenants())
    if json_output:
        print_json([asdict(tenant) for tenant in tenants])
    elif tenants:
        rows = [(t.name, t.period, *map(money, (t.budget, t.spent, t.held, t.remaining, t.run_cap))) for t in tenants]
        print_table(("tenant", "period", "budget", "spent", "held", "remaining", "run cap"), rows)
    else:
        click.echo("There are no tenants yet; add one with `earmark tenant set NAME --budget 50`.")


@command.command()
@click.argument("name")
@store_option
@json_option
def show(name: str, store: str, json_output: bool) -> None:
    """One tenant's limits and spend."""
    with explained():
        tenant = asyncio.run(Store(store).tenant(name.strip()))
    _print_one(tenant, json_output)


def _limit(text: str) -> str | None:
    return None if text.strip().lower() == "none" else text


def _print_one(tenant: Tenant, json_output: bool) -> None:
    if json_output:
        print_json(asdict(tenant))
        return
    span = {"day": " a day", "month": " a month", "lifetime": " in all"}[tenant.period]
    rows = [
        ("Tenant", tenant.name),
        ("Budget", "none" if tenant.budget is None else money(tenant.budget) + span),
        *((label.replace("_", " ").capitalize(), money(getattr(tenant, label))) for label in _FIGURES),
        *((f"Run cap for {feature}", money(cap)) for feature, cap in tenant.feature_caps.items()),
    ]
    print_table(None, [row for row in rows if row[1]])


_FIGURES = ("spent", "held", "remaining", "run_cap", "agent_cap", "call_cap")
