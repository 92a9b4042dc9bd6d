"""What was charged in a period, from the store's daily totals."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple, Self

from earmark.orchestrator.budget.money import Pico, to_usd
from earmark.orchestrator.review.selection import Selection, moment
from earmark.orchestrator.review.sql_sums import join_parts, sum_in_parts
from earmark.orchestrator.store.calls import DAY_S

_TOTALS = f"{sum_in_parts('spent')}, {sum_in_parts('assumed')}, SUM(calls), SUM(breaches)"
_ASSUMED = "CASE WHEN basis = 'assumed' THEN charge ELSE 0 END"
_OF_CALLS = (
    f"{sum_in_parts('charge')}, {sum_in_parts(_ASSUMED)}, count(*), SUM(CASE WHEN charge > hold THEN 1 ELSE 0 END)"
)
_SKEW_S = 600
"""A run's times and its calls' may come from different machines."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Spend:
    spent: Decimal
    measured: Decimal
    assumed: Decimal
    """The part of `spent` that was charged at its hold, because the provider gave no usage."""
    calls: int
    breaches: int


class Totals(NamedTuple):
    spent: Pico = 0
    assumed: Pico = 0
    calls: int = 0
    breaches: int = 0

    @classmethod
    def of(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))

    def figures(self) -> dict[str, Any]:
        """The fields of a `Spend`."""
        amounts = {"spent": self.spent, "measured": self.spent - self.assumed, "assumed": self.assumed}
        return {name: to_usd(each) for name, each in amounts.items()} | {"calls": self.calls, "breaches": self.breaches}


class Spending(NamedTuple):
    days: dict[date, Spend]
    """UTC days with at least one call, in order."""
    lines: dict[tuple[str, str], Totals]
    """By tenant and feature."""


def spending(selection: Selection) -> Spending:
    first_whole = 0 if selection.since is None else -int(-selection.since // DAY_S)
    whole = f"day >= {first_whole}"
    by_day = selection.ask(f"SELECT day, {_TOTALS} FROM spend", None, whole, then="GROUP BY day")
    by_line = selection.ask(f"SELECT tenant, feature, {_TOTALS} FROM spend", None, whole, then="GROUP BY 1, 2")
    days = {day: _totals(*sums) for day, *sums in by_day}
    lines = defaultdict[tuple[str, str], list[Totals]](list)
    for tenant, feature, *sums in by_line:
        lines[tenant, feature].append(_totals(*sums))
    if edge := _part_of_a_day(selection, first_whole):
        days[first_whole - 1] = Totals.of(_totals(*found[2:]) for found in edge)
        for tenant, feature, *sums in edge:
            lines[tenant, feature].append(_totals(*sums))
    return Spending(
        {moment(day * DAY_S).date(): Spend(**totals.figures()) for day, totals in sorted(days.items())},
        {line: Totals.of(parts) for line, parts in lines.items()},
    )


def _part_of_a_day(selection: Selection, next_day: int) -> list[Any]:
    """From `since` to midnight: the totals of the runs that lie within, and the calls of those that may reach in."""
    since, midnight = selection.since, next_day * DAY_S
    if since is None or since == midnight:
        return []
    has_ended = "lease IS NULL AND status <> 'open'"
    within = f"{has_ended} AND started >= {since + _SKEW_S!r} AND updated < {midnight - _SKEW_S}"
    earlier = f"{has_ended} AND updated < {since - _SKEW_S!r}"
    begun = f"started < {midnight + _SKEW_S}"
    others = f"""
        SELECT run, tenant FROM runs WHERE {begun} AND NOT ({earlier}) AND NOT ({within})
        UNION ALL SELECT DISTINCT '', tenant FROM spend WHERE day = {next_day - 1}
    """
    same_run = "calls.run = those.run AND calls.tenant = those.tenant"
    where, values = selection.where("at", same_run, f"at < {midnight}", table="calls.")
    of_calls = f"SELECT calls.tenant, feature, {_OF_CALLS} FROM ({others}) AS those CROSS JOIN calls {where}"
    of_runs = f"SELECT tenant, feature, {_TOTALS} FROM runs"
    return [
        *selection.ask(of_runs, None, begun, within, "calls > 0", then="GROUP BY 1, 2"),
        *selection.db.run(f"{of_calls} GROUP BY 1, 2", *values),
    ]


def _totals(*sums: int) -> Totals:
    return Totals(join_parts(*sums[:2]), join_parts(*sums[2:4]), *sums[4:])
