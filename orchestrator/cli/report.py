"""`earmark report`"""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from earmark.agents.errors import SetupError
from earmark.orchestrator import review
from earmark.orchestrator.cli.options import json_option, store_option
from earmark.orchestrator.cli.runs import (
    end_of,
    label_simulated,
    print_heading,
    print_rows,
    print_runs,
    start_of,
    tenant_and_feature_options,
    until_option,
)
from earmark.orchestrator.cli.terminal import console, explained, many, money, one_line, print_json, print_table, when
from earmark.orchestrator.review import Cost, Report, RunSummary, formatting
from earmark.orchestrator.review.export import as_csv, as_json
from earmark.orchestrator.review.flagged_charges import FlaggedCharges

_LINES_PER_LISTED_RUN = 4
_SPARE = ("per run", "succeeded", "under 1/4", "ran out")


@click.command()
@click.option("--since", metavar="WHEN", help="Like 12h, 7d, 2027-01-31 or all. By default the period is a week.")
@until_option
@tenant_and_feature_options
@click.option("-n", "--limit", type=click.IntRange(1, 10**6), default=5, metavar="N", help="The length of each list.")
@store_option
@json_option
@click.option("--csv", "csv_output", is_flag=True, help="Print one row for each tenant and feature.")
def command(
    since: str | None, until: str | None, limit: int, store: str, json_output: bool, csv_output: bool, **names: Any
) -> None:
    """Review a period: what it cost, which envelopes were too small or too large, and what to try instead."""
    with explained():
        if json_output and csv_output:
            raise SetupError("Choose --json or --csv, not both.")
        end, now = end_of(until), datetime.now(UTC)
        start = min(end or now, now) - timedelta(days=7) if since is None else start_of(since)
        report = asyncio.run(review.report(store, since=start, until=end, limit=limit, **names))
    if json_output:
        print_json(as_json(report))
    elif csv_output:
        click.echo(as_csv(report), nl=False)
    elif report.is_empty:
        click.echo(formatting.nothing_in(report))
    else:
        label_simulated(report.simulated)
        _print_totals(report)
        _print_costs(report, limit * _LINES_PER_LISTED_RUN)
        _print_models(report, limit * _LINES_PER_LISTED_RUN)
        _print_budgets(report)
        _print_envelopes(report)
        _print_flagged_charges(report)
        _print_suggestions(report)


def _print_totals(report: Report) -> None:
    total, until = report.total, when(report.until.timestamp())
    period = f"{when(report.since.timestamp() or 1)} to {until} UTC" if report.since else f"all time, to {until} UTC"
    parts = f" ({money(total.measured)} measured, {money(total.assumed)} assumed)" * bool(total.assumed)
    each = f", at {money(total.cost_per_success)} each" * bool(total.successes)
    rows = [
        ("Period", period),
        ("Tenant", total.tenant),
        ("Feature", total.feature),
        ("Spent", f"{money(total.spent)} over {many(total.calls, 'call')}{parts}"),
        ("Runs", f"{total.runs:,}, of which {total.successes:,} succeeded{each}"),
    ]
    print_table(None, [row for row in rows if row[1]])


def _print_costs(report: Report, most: int) -> None:
    print_heading("Cost per successful run")
    if len(report.tenants) > 1 and len(report.features) > 1:
        print_rows([{"feature": line.feature or "(none)", **_figures(line)} for line in report.features[:most]], _SPARE)
        _say("")
    print_rows(
        [{"tenant": line.tenant, "feature": line.feature, **_figures(line)} for line in report.lines[:most]], _SPARE
    )
    if len(report.lines) > most:
        _say(f"and {len(report.lines) - most:,} more; --csv has them all.", "dim")


def _print_models(report: Report, most: int) -> None:
    if report.models:
        print_heading("Spend by model")
    print_rows(
        [
            {"model": f"{each.provider}:{each.model}", "spent": money(each.spent)}
            | {"share": formatting.percent(each.spent, report.total.spent), "calls": f"{each.calls:,}"}
            | {"assumed": money(each.assumed or None)}
            for each in report.models[:most]
        ]
    )
    if len(report.models) > most:
        _say(f"and {len(report.models) - most:,} more; --json has them all.", "dim")


def _print_budgets(report: Report) -> None:
    if report.budgets:
        print_heading("Tenants nearest their budgets")
    print_rows(
        [
            {"tenant": tenant.name, "inside": tenant.parent, "period": formatting.PERIODS[tenant.period]}
            | {name: money(getattr(tenant, name)) for name in ("spent", "held", "budget")}
            | {"credit": money(tenant.credit or None), "used": formatting.percent(tenant.spent, tenant.limit)}
            for tenant in report.budgets
        ]
    )


def _figures(line: Cost) -> dict[str, str]:
    return {
        "spent": money(line.spent),
        "runs": f"{line.runs:,}",
        "succeeded": f"{line.successes:,}",
        "per success": money(line.cost_per_success),
        "per run": money(line.cost_per_run),
        "ran out": f"{line.ran_out:,}",
        "under 1/4": f"{line.underused:,}",
    }


def _print_envelopes(report: Report) -> None:
    short, idle = report.ran_out, report.underused
    print_heading("Hit their envelope")
    _say(f"{formatting.shortage(short)}." if short.runs else "None.")
    for role, shortage in short.roles.items():
        _say(f"  {one_line(role)}: {formatting.shortage(shortage)}")
    _print_latest(short.latest, short.runs, "ran-out")
    print_heading("Used under a quarter")
    used = f"{many(idle.runs, 'run')} spent {formatting.cents(idle.spent)} of {formatting.cents(idle.budget)}."
    _say(used if idle.runs else "None.")
    _print_latest(idle.latest, idle.runs, "underused")


def _print_latest(latest: Sequence[RunSummary], count: int, kind: str) -> None:
    print_runs(latest)
    if count > len(latest):
        _say(f"and {count - len(latest):,} more; `earmark runs --only {kind}` lists them.", "dim")


def _print_flagged_charges(report: Report) -> None:
    _print_charges("Assumed spend", report.assumed, formatting.ASSUMED)
    _print_charges("Breaches", report.breaches, formatting.BREACH)
    _print_charges("Stale holds", report.stale, formatting.STALE)


def _print_charges(title: str, charges: FlaggedCharges, meaning: str) -> None:
    print_heading(title)
    _say(f"{money(charges.amount)} in {many(charges.calls, 'call')}, {meaning}" if charges.calls else "None.")
    for name, cause in charges.causes.items():
        _say(f"  {one_line(name)}: {money(cause.amount)} in {many(cause.calls, 'call')}")
    print_rows(
        [
            {"run": call.run_id, "started": when(call.started.timestamp()), "tenant": call.tenant, "agent": call.agent}
            | {"hold": money(call.hold), "charge": money(call.charge), "outcome": formatting.ending(call)}
            for call in charges.latest
        ],
        spare=("started", "agent", "tenant"),
    )


def _print_suggestions(report: Report) -> None:
    print_heading("Suggested splits")
    _say(formatting.HOW_SPLIT if report.suggestions else formatting.NO_SPLIT, "dim")
    for split in report.suggestions:
        now = "" if split.current is None else f", in place of {formatting.cents(split.current)}"
        unknown = f"; {split.ran_out:,} ran out, and may need more" * bool(split.ran_out)
        _say(f"{one_line(split.feature or 'Runs without a feature')}: {formatting.cents(split.budget)}{now}", "bold")
        _say(f"  {formatting.as_code(split)}", "cyan")
        covered = f"It would have covered {split.covered:,} of {many(split.runs, 'run')}{unknown}."
        _say(f"  It allows for {many(split.workers, 'task')} of {formatting.cents(split.share)}. {covered}")


def _say(text: str, style: str = "") -> None:
    console().print(text, style=style)
