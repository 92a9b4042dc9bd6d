"""What an agent's first call would hold, found without making it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import ceil
from typing import Any

from earmark.agents.agent import Agent
from earmark.agents.errors import RunNotPermitted
from earmark.agents.messages import Message
from earmark.agents.text import clip_evenly
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.runtime.agent_runner import settings_of
from earmark.orchestrator.runtime.attempt.quote import Quote
from earmark.orchestrator.runtime.conversation.agent_call import AgentCall
from earmark.orchestrator.runtime.conversation.transcript import Transcript
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.wire.api import PrefixVariant

LEAST_FINDINGS_CHARS = 1_500
_TRIMS = 6


async def first_call(branch: BranchState, agent: Agent[Any], messages: Sequence[Message], share: Pico | None) -> Quote:
    """At its floor, and counted by the provider if caution about its size is a tenth of `share`."""
    call = await _measured(branch, agent, messages, share)
    return call.price().at(call.floor)


async def _measured(
    branch: BranchState, agent: Agent[Any], messages: Sequence[Message], share: Pico | None
) -> AgentCall:
    settings = settings_of(branch, agent)
    transcript = Transcript(branch.settings.routes[settings.model], settings, messages)
    transcript.vary(PrefixVariant())
    call, request = AgentCall(branch, transcript), transcript.request
    caution = (request.bound - request.likely) * call.price().per_input
    window = call.route.tariff.context_window
    if request.is_opaque or (share is not None and 10 * caution > share) or (window and 2 * request.likely > window):
        with suppress(RunNotPermitted):  # the call itself will meet the same guard, and be stopped in the usual way
            await call.counted(always=True)
    return call


async def trimmed(
    branch: BranchState, agent: Agent[Any], findings: Sequence[str], write: Callable[[Sequence[str]], list[Message]]
) -> list[Message]:
    """The prompt that `write` makes of the findings, clipped evenly until two attempts fit, or failing that one."""
    branch.adopt_limits(settings_of(branch, agent).limits)
    branch.keep_a_second_attempt()
    whole = chars = sum(map(len, findings))
    least, attempts = min(whole, LEAST_FINDINGS_CHARS), 2
    for _ in range(_TRIMS):
        call = await _measured(branch, agent, write(clip_evenly(findings, chars)), branch.account.available)
        excess = _excess_chars(call, attempts)
        if chars - excess < least and attempts == 2:
            excess = _excess_chars(call, attempts := 1)
        if not excess or not chars:
            break
        chars = max(0, chars - excess - 64)
    if chars < whole:
        branch.adapted("trimmed_findings", f"from {whole:,} to {chars:,} characters")
    return write(clip_evenly(findings, chars))


def _excess_chars(call: AgentCall, attempts: int) -> int:
    """How many characters the prompt has to shed."""
    request, quote, window = call.request, call.price().at(call.floor), call.route.tariff.context_window
    is_counted = request.is_counted
    per_token = min(6, request.size / request.likely) if is_counted else 1
    spare = [0.0]
    if window:
        spare.append((window - call.floor - request.likely) * (per_token if is_counted else 3))
    if (money := call.spendable) is not None and quote.per_input and not quote.declared:
        if (available := call.state.account.available) is not None:
            money = min(money, available // attempts)
        # Where there is money to spare, a third of it goes to the answer rather than to more findings.
        limit = max(call.floor, min(call.max_tokens, money // 3 // max(1, quote.per_output)))
        spare.append((money - quote.at(limit).hold) / quote.per_input * per_token)
    return ceil(-min(spare))
