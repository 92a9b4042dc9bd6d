"""What caching saved, which is arithmetic on recorded usage, and what fitting saved, which is an estimate."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

import orjson

from earmark.agents.messages import Usage
from earmark.orchestrator.budget.money import Pico, to_pico, to_usd
from earmark.orchestrator.budget.prices import Rates
from earmark.orchestrator.review.selection import Selection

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
    notes = [found for agent in shortened for _, detail in latest[agent] if (found := _COST_OF_NOTES.search(detail))]
    saved = sum(map(_saved_by_shorter_prompts, _calls(selection, shortened)))
    kinds = Counter(kind for changes in latest.values() for kind in dict(changes))
    return Savings(
        caching=caching,
        fitting=to_usd(saved - sum(to_pico(found[1]) for found in notes)),
        adaptations=dict(kinds.most_common()),
        is_partial=len(agents) > MAX_AGENTS,
    )


def _adapted_agents(selection: Selection) -> dict[AgentKey, list[tuple[str, str]]]:
    is_its_run = "runs.run = branches.run AND runs.tenant = branches.tenant"
    where, values = selection.where("opened", "adaptations <> '[]'", is_its_run, table="runs.")
    select = "SELECT runs.run, runs.tenant, path, adaptations FROM branches CROSS JOIN runs"
    found = selection.db.run(f"{select} {where} ORDER BY opened DESC LIMIT {MAX_AGENTS + 1}", *values)
    return {(run, tenant, path): orjson.loads(changes) for run, tenant, path, changes in found}


def _calls(selection: Selection, agents: set[AgentKey]) -> list[list[tuple[Usage, Rates]]]:
    """Each agent's, in order."""
    is_measured = "basis = 'measured' AND usage IS NOT NULL AND rates IS NOT NULL"
    sql = f"SELECT run, tenant, agent, usage, rates FROM calls WHERE run IN (*) AND {is_measured} ORDER BY run, at, id"
    calls = defaultdict(list)
    for run, tenant, agent, usage, rates in selection.db.run_for_keys(sql, sorted({run for run, _, _ in agents})):
        if (run, tenant, agent) in agents:
            calls[run, tenant, agent].append((Usage(*orjson.loads(usage)), Rates(*orjson.loads(rates))))
    return list(calls.values())


def _saved_by_shorter_prompts(calls: Sequence[tuple[Usage, Rates]]) -> Pico:
    """A prompt only grows unless it is fitted, so each fall in its size would have been sent with every later call.

    An agent that uses the cache would have read those tokens from it, and pays to cache its new prompt.
    """
    uses_cache = any(usage.cache_read_tokens for usage, _ in calls)
    dropped = saved = 0
    for (before, _), (usage, rates) in pairwise(calls):
        rate = rates.cache_read if uses_cache else rates.input
        if usage.input_tokens < before.input_tokens:
            dropped += before.input_tokens - usage.input_tokens
            saved -= rates.cost(usage._replace(output_tokens=0, web_searches=0)) - usage.input_tokens * rate
        saved += dropped * rate
    return saved
