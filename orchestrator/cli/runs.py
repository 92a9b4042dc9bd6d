"""`earmark runs`"""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click
from click.core import ParameterSource
from rich.text import Text

from earmark.orchestrator import review
from earmark.orchestrator._store import schema
from earmark.orchestrator.cli.options import F, end_moment, json_option, moment, store_option
from earmark.orchestrator.cli.terminal import console, explained, many, money, one_line, print_json, print_table, when
from earmark.orchestrator.review import RunSummary, Savings, Waiting
from earmark.orchestrator.review import _figures as figures
from earmark.orchestrator.review import _formatting as formatting
from earmark.orchestrator.review._export import as_json
from earmark.orchestrator.review._run_list import KINDS

_WRAPPED_AT = {"notes": 16, "outcome": 16, "trouble": 12}
"""Columns of words, which can go on in a second line."""


def tenant_and_feature_options(command: F) -> F:
    command = click.option("--feature", metavar="NAME", help="Only this feature.")(command)
    return click.option("--tenant", metavar="NAME", help="Only this tenant; '' is the work that has none.")(command)


def until_option(command: F) -> F:
    about = "Like 2d, or 2027-01-31, which includes that day. By default now."
    return click.option("--until", metavar="WHEN", help=about)(command)


def end_of(until: str | None) -> datetime | None:
    return None if until is None else end_moment(until, "--until")


def start_of(since: str) -> datetime | None:
    return None if since.strip().lower() == "all" else moment(since, "--since")


@click.command()
@click.option("--since", default="all", metavar="WHEN", help="Like 12h, 7d or 2027-01-31. By default all time.")
@until_option
@tenant_and_feature_options
@click.option("--only", type=click.Choice([kind.replace("_", "-") for kind in KINDS], case_sensitive=False))
@click.option("--dearest", is_flag=True, help="Order by spend, and not by time.")
@click.option("-n", "--limit", type=click.IntRange(1, 10**9), default=20, show_default=True, metavar="N")
@store_option
@json_option
def command(
    since: str,
    until: str | None,
    only: str | None,
    dearest: bool,
    limit: int,
    store: str,
    json_output: bool,
    **names: Any,
) -> None:
    """List the latest runs, each with its spend against its envelope. Times are UTC."""
    with explained():
        filters: dict[str, Any] = {"since": start_of(since), "until": end_of(until), **names}
        filters["only"] = only and only.replace("-", "_")
        found = asyncio.run(review.runs(store, order="dearest" if dearest else "newest", limit=limit + 1, **filters))
    if json_output:
        print_json(as_json(found[:limit]))
    elif not found:
        is_filtered = any(value is not None for value in filters.values())
        click.echo("No run matches; leave out a filter, or look further back." if is_filtered else formatting.NO_RUNS)
    else:
        label_simulated(any(run.simulated for run in found))
        print_runs(found[:limit])
        more = " There are more; raise --limit to see them." * (len(found) > limit)
        console().print(f"\n`earmark show RUN` opens one.{more}", style="dim")


def label_simulated(is_simulated: bool) -> None:
    if is_simulated:
        console().print(formatting.SIMULATED + "\n", style="bold yellow")


def print_heading(title: str) -> None:
    console().print()
    console().rule(Text(one_line(title)), align="left", style="dim")


def print_runs(runs: Sequence[RunSummary]) -> None:
    rows = [
        {
            "run": run.run_id,
            "started": when(run.started.timestamp()),
            "tenant": run.tenant,
            "feature": run.feature,
            "status": run.status,
            "spent": money(run.spent),
            "budget": "" if run.budget is None else figures.cents(run.budget, exact=True),
            "used": figures.percent(run.spent, run.budget),
            "notes": ", ".join(formatting.remarks(run)),
        }
        for run in runs
    ]
    print_rows(rows, spare=("used", "feature", "started", "budget"))


def named_store() -> str | None:
    """The store, if a command that is suggested must name it too. It has no password."""
    context = click.get_current_context()
    is_named = context.get_parameter_source("store") == ParameterSource.COMMANDLINE
    return schema.display_name(context.params["store"]) if is_named else None


def print_waiting(waits: Sequence[Waiting]) -> None:
    if waits:
        print_heading("Waiting for a decision")
    for wait in waits:
        where = f"in {wait.run_id}" + f" of {wait.tenant}" * bool(wait.tenant)
        lines = [f"{formatting.request(wait)} Waiting for {figures.duration(wait.age)}, {where}."]
        lines += [wait.arguments] if wait.arguments else []
        lines += formatting.decisions(wait, named_store()) or [formatting.remedy(wait)]
        console().print("\n  ".join(map(one_line, lines)), soft_wrap=True)


def print_savings(savings: Savings) -> None:
    if not (savings.caching or savings.adaptations):
        return
    print_heading("What caching and fitting saved")
    amounts = [("Caching", savings.caching, formatting.CACHING), ("Fitting", savings.fitting, formatting.FITTING)]
    rows = [(name, figures.precise(amount), how) for name, amount, how in amounts if amount]
    rows += [
        (kind, many(count, "agent"), formatting.ADAPTATIONS.get(kind, ""))
        for kind, count in savings.adaptations.items()
    ]
    print_table(None, rows)
    if savings.is_partial:
        console().print(formatting.SOME_AGENTS, style="dim")


def print_rows(rows: Sequence[dict[str, Any]], spare: Sequence[str] = ()) -> None:
    """A table without its empty columns, and without as many `spare` ones, in order, as it takes to fit a terminal."""
    if not rows:
        return
    widths = {
        heading: 2 + max(len(heading), min(longest, _WRAPPED_AT.get(heading, longest)))
        for heading in rows[0]
        if (longest := max(len(row[heading] or "") for row in rows))
    }
    dropped = []
    for heading in spare:
        if heading in widths and sum(widths.values()) - 2 > console().width:
            del widths[heading]
            dropped.append(heading)
    print_table(list(widths), [[row[heading] or "" for heading in widths] for row in rows])
    if dropped:
        console().print(f"A wider terminal, or --json, also shows: {', '.join(dropped)}.", style="dim")
