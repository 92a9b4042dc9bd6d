"""What caching saved, which is arithmetic on recorded usage, and what fitting saved, which is an estimate."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from statistics import median_low

import orjson

from earmark.agents._messages import Usage
from earmark.orchestrator._budget.money import Pico, shown, to_pico, to_usd
from earmark.orchestrator._budget.prices import Rates
from earmark.orchestrator.review._selection import Selection

MAX_AGENTS = 500
_SHORTENS_PROMPT = ("compacted", "summarized", "clipped_tool_results")
_COST_OF_NOTES = re.compile(r", for (\$[\d.]+)")

AgentKey = tuple[str, str, str]
"""Its run, its tenant and its path."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Savings:
    """Either amount is negative if it cost more than it saved."""

    caching: Decimal
    """What the same prompts would have cost with no cache, less what they did cost, writes included."""
    fitting: Decimal
    """An estimate: what the tokens that were dropped from prompts would have cost again, less the notes' cost."""
    adaptations: dict[str, int]
    """How many agents made each kind. The commonest first."""
    is_partial: bool
    """Whether `fitting` and `adaptations` cover only the latest 500 agents that adapted."""


def savings(selection: Selection, caching: Decimal) -> Savings:
    agents = _adapted_agents(selection)
    latest = dict(list(agents.items())[:MAX_AGENTS])
    shortened = {agent for agent, changes in latest.items() if any(kind in _SHORTENS_PROMPT for kind, _ in changes)}
    saved = sum(_saved_by_fitting(calls, latest[agent]) for agent, calls in _calls(selection, shortened).items())
    kinds = Counter(kind for changes in latest.values() for kind in dict(changes))
    return Savings(
        caching=caching,
        fitting=to_usd(saved),
        adaptations=dict(kinds.most_common()),
        is_partial=len(agents) > MAX_AGENTS,
    )


def _adapted_agents(selection: Selection) -> dict[AgentKey, list[tuple[str, str]]]:
    is_its_run = "runs.run = branches.run AND runs.tenant = branches.tenant"
    where, values = selection.where("opened", "adaptations <> '[]'", is_its_run, table="runs.")
    select = "SELECT runs.run, runs.tenant, path, adaptations FROM branches CROSS JOIN runs"
    found = selection.db.run(f"{select} {where} ORDER BY opened DESC LIMIT {MAX_AGENTS + 1}", *values)
    return {(run, tenant, path): orjson.loads(changes) for run, tenant, path, changes in found}


def _calls(selection: Selection, agents: set[AgentKey]) -> dict[AgentKey, list[tuple[Usage, Rates]]]:
    """Each agent's, in order."""
    is_measured = "basis = 'measured' AND usage IS NOT NULL AND rates IS NOT NULL"
    sql = f"SELECT run, tenant, agent, usage, rates FROM calls WHERE run IN (*) AND {is_measured} ORDER BY run, at, id"
    calls = defaultdict(list)
    for run, tenant, agent, usage, rates in selection.db.run_for_keys(sql, sorted({run for run, _, _ in agents})):
        if (run, tenant, agent) in agents:
            calls[run, tenant, agent].append((Usage(*orjson.loads(usage)), Rates(*orjson.loads(rates))))
    return calls


def _saved_by_fitting(calls: Sequence[tuple[Usage, Rates]], changes: Sequence[tuple[str, str]]) -> Pico:
    """The calls that wrote notes are known by their cost, which their adaptations record."""
    notes = [found[1] for _, detail in changes if (found := _COST_OF_NOTES.search(detail))]
    steps = [
        (usage, rates)
        for (usage, rates), (following, _) in pairwise([*calls, calls[-1]])
        if following.input_tokens >= usage.input_tokens or shown(rates.cost(usage)) not in notes
    ]
    return _saved_by_shorter_prompts(steps) - sum(map(to_pico, notes))


def _saved_by_shorter_prompts(steps: Sequence[tuple[Usage, Rates]]) -> Pico:
    """Where a prompt shrank, it would otherwise have grown as usual, and been that much larger in every later call.

    An agent that uses the cache would have read its earlier prompt from it, and paid in full only for the growth.
    """
    pairs = [(before.input_tokens, usage, rates) for (before, _), (usage, rates) in pairwise(steps)]
    growth = median_low([usage.input_tokens - size for size, usage, _ in pairs if usage.input_tokens >= size] or [0])
    uses_cache = any(usage.cache_read_tokens for usage, _ in steps)
    dropped = saved = 0
    for size, usage, rates in pairs:
        for_old = rates.cache_read if uses_cache else rates.input
        saved += dropped * for_old
        if usage.input_tokens < size:
            for_new = rates.cache_write if usage.cache_write_tokens else rates.input
            saved += size * for_old + growth * for_new - rates.cost(usage._replace(output_tokens=0, web_searches=0))
            dropped += size + growth - usage.input_tokens
    return saved
