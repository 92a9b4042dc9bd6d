"""What a successful run costs, by tenant and feature."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from earmark.orchestrator._budget.money import Pico, scaled, to_usd
from earmark.orchestrator.review import _refusals as refusals
from earmark.orchestrator.review import _run_list as run_list
from earmark.orchestrator.review._selection import Selection
from earmark.orchestrator.review._spending import Spend, Totals
from earmark.orchestrator.review._sql_sums import join_parts, sum_in_parts

TenantAndFeature = tuple[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Cost(Spend):
    """Spend counts the calls made in the period. The rest counts the runs that started in it."""

    tenant: str | None
    feature: str | None
    runs: int
    successes: int
    """Runs that were marked useful, or that have no mark and ended `complete` or `closed`."""
    ran_out: int
    failed: int
    """Runs that began, and ended without an answer."""
    refusals: int
    """Runs that were not let in, and calls that a gateway turned away, in the period."""
    underused: int
    workflows: int
    """Runs of a workflow that reached synthesis, from which a split can be drawn."""
    cost_per_run: Decimal | None
    """Over the runs that made a call and are no longer under way."""
    cost_per_success: Decimal | None
    """What those runs cost, failures included, divided by the successes."""

    @property
    def trouble(self) -> float:
        """The part of its work that met its commonest trouble, from 0 to 1."""
        tries = self.runs or self.calls + self.refusals
        return min(1, max(self.ran_out, self.failed, self.refusals) / tries) if tries else 0


class Costs(NamedTuple):
    total: Cost
    tenants: list[Cost]
    features: list[Cost]
    lines: list[Cost]


class _Tally(NamedTuple):
    runs: int = 0
    successes: int = 0
    ran_out: int = 0
    failed: int = 0
    underused: int = 0
    workflows: int = 0
    paid_for: int = 0
    their_cost: Pico = 0
    refusals: int = 0


def costs(selection: Selection, spend: dict[TenantAndFeature, Totals]) -> Costs:
    tallies = _tallies(selection)
    lines = {line: (*spend.get(line, Totals()), *tallies.get(line, _Tally())) for line in spend.keys() | tallies.keys()}

    def grouped(by: Callable[[TenantAndFeature], TenantAndFeature]) -> list[Cost]:
        groups = defaultdict(list)
        for line, figures in lines.items():
            groups[by(line)].append(figures)
        return _dearest_first({line: tuple(map(sum, zip(*parts, strict=True))) for line, parts in groups.items()})

    whole = (selection.tenant or "", selection.feature or "")
    return Costs(
        next(iter(grouped(lambda _: whole)), _cost(whole, ())),
        grouped(lambda line: (line[0], whole[1])),
        grouped(lambda line: (whole[0], line[1])),
        _dearest_first(lines),
    )


def _tallies(selection: Selection) -> dict[TenantAndFeature, _Tally]:
    is_over = f"{run_list.status(selection)} NOT IN {run_list.UNDER_WAY}"
    succeeded = f"{is_over} AND (useful = 1 OR (useful IS NULL AND calls > 0 AND status IN ('complete', 'closed')))"
    tests = (
        succeeded,
        *(run_list.condition(selection, kind) for kind in ("ran_out", "failed", "underused")),
        run_list.IS_WORKFLOW,
    )
    counts = ", ".join(f"count(*) FILTER (WHERE {test})" for test in (*tests, f"calls > 0 AND {is_over}"))
    cost = sum_in_parts(f"CASE WHEN {is_over} THEN spent ELSE 0 END")
    found = selection.ask(
        f"SELECT tenant, feature, count(*), {counts}, {cost} FROM runs", "started", then="GROUP BY 1, 2"
    )
    tallies = {(tenant, feature): [*each, join_parts(high, low)] for tenant, feature, *each, high, low in found}
    refused, no_runs = refusals.by_tenant_and_feature(selection), _Tally()[:-1]
    return {line: _Tally._make([*tallies.get(line, no_runs), refused.get(line, 0)]) for line in {*tallies, *refused}}


def _dearest_first(lines: Mapping[TenantAndFeature, tuple[int, ...]]) -> list[Cost]:
    return [_cost(line, lines[line]) for line in sorted(lines, key=lambda line: (-lines[line][0], line))]


def _cost(line: TenantAndFeature, figures: tuple[int, ...]) -> Cost:
    tally = _Tally(*figures[4:])
    return Cost(
        **Totals(*figures[:4]).figures(),
        tenant=line[0] or None,
        feature=line[1] or None,
        runs=tally.runs,
        successes=tally.successes,
        ran_out=tally.ran_out,
        failed=tally.failed,
        refusals=tally.refusals,
        underused=tally.underused,
        workflows=tally.workflows,
        cost_per_run=_each(tally.their_cost, tally.paid_for),
        cost_per_success=_each(tally.their_cost, tally.successes),
    )


def _each(amount: Pico, count: int) -> Decimal | None:
    return to_usd(scaled(amount, 1, count)) if count else None
