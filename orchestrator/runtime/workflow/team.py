"""A workflow's roles, and whether an envelope can pay for them."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from earmark.agents.agent import Agent, prepared
from earmark.agents.errors import SetupError
from earmark.agents.messages import Message, User
from earmark.agents.roles import Synthesizer
from earmark.guards import Call, Chain, Refusal
from earmark.guards.limits import narrow
from earmark.orchestrator.budget.envelope import RESERVE_PERCENT, WORKERS, Envelope, Needs, Split
from earmark.orchestrator.budget.money import Pico, shown, to_usd
from earmark.orchestrator.runtime.agent_runner import check_models, settings_of
from earmark.orchestrator.runtime.attempt.quote import Quote
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.workflow.estimate import LEAST_FINDINGS_CHARS, first_call
from earmark.orchestrator.runtime.workflow.tasks import Funding
from earmark.orchestrator.runtime.workflow.workflow import Workflow

_TASK_CHARS = 200
"""Stands in for a task that has not been planned yet."""


class Question(NamedTuple):
    """What the run was asked, and the conversation before it."""

    history: Sequence[Message]
    request: User

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Question":
        assert isinstance(messages[-1], User)
        return cls(messages[:-1], messages[-1])

    def prompt(self, text: str, *, attached: bool = True) -> list[Message]:
        return [*self.history, User(text, self.request.attachments if attached else ())]


async def check_funding(workflow: Workflow[Any], question: Question, root: BranchState, envelope: Envelope) -> Funding:
    """Split the envelope at the models' prices. Raises, with nothing spent, if the run can't work."""
    for agent in workflow.agents:
        check_models(root, agent)
    task, cap = question.request.text, envelope.cap
    small = None if cap is None else cap * RESERVE_PERCENT // 100
    share = None if cap is None else cap // 2 // (envelope.workers or WORKERS)
    plan = await first_call(root, workflow.planner, question.prompt(workflow.planner.brief(task, WORKERS)), small)
    brief = workflow.synthesizer.brief(task, ["x " * (LEAST_FINDINGS_CHARS // 2)], [])
    synthesis = await first_call(root, workflow.synthesizer, question.prompt(brief, attached=False), small)
    work = {
        name: await first_call(root, worker, question.prompt(worker.brief(task, "x " * (_TASK_CHARS // 2), [])), share)
        for name, worker in workflow.workers.items()
    }
    for agent, quote in zip(workflow.agents, (plan, *work.values(), synthesis), strict=True):
        if refusal := quote.unpriced or await _forbidden(root, agent, quote):
            raise root.refuse(refusal)
    if (
        root.deadline is not None
        and (workflow.synthesis_s or 0) >= root.deadline - asyncio.get_running_loop().time() > 0
    ):
        raise SetupError("synthesis_s leaves the workers none of the deadline; lower it, or raise deadline_s.")
    least = {
        name: quote.hold * (2 if prepared(workflow.workers[name]).toolbox.tools else 1) for name, quote in work.items()
    }
    needs = Needs(plan.hold, max(least.values()), synthesis.hold)
    if cap is None:
        return Funding(Split(0, 0, envelope.workers or WORKERS, 0), needs, least, workflow.rounds, workflow.synthesis_s)
    split = envelope.split(needs)
    if problem := _problem(envelope, split, needs, min(quote.hold for quote in work.values())):
        raise root.refuse(Refusal("envelope_too_small", problem))
    return Funding(split, needs, least, workflow.rounds, workflow.synthesis_s)


async def _forbidden(root: BranchState, agent: Agent[Any], quote: Quote) -> Refusal | None:
    """Whether the limits rule out the synthesizer, in which case all that is spent before it would be wasted."""
    if not isinstance(agent, Synthesizer):
        return None
    limits = narrow(root.inherited.limits, settings_of(root, agent).limits)
    return await Chain(limits).check(Call("synthesizer", effort=agent.effort, worst_case=to_usd(quote.hold)))


def _problem(envelope: Envelope, split: Split, needs: Needs, one_call: Pico) -> str | None:
    other_ways = "lower max_tokens, or use a cheaper model."
    if split.reserve < needs.synthesis and envelope.reserve is not None:
        return (
            f"Synthesis needs up to {shown(needs.synthesis)} and the reserve is {shown(split.reserve)}; "
            f"raise the reserve, {other_ways}"
        )
    if split.reserve < needs.synthesis or (split.share < one_call and envelope.workers is None):
        enough = split.planner + max(split.reserve, needs.synthesis) + needs.worker
        return (
            f"Synthesis needs up to {shown(needs.synthesis)} and a worker {shown(needs.worker)}, which the budget of "
            f"{shown(envelope.cap or 0)} can't cover; raise it to about {shown(enough)}, {other_ways}"
        )
    if split.share < one_call:
        return (
            f"Each of {split.workers} workers would get {shown(split.share)} and one call needs up to "
            f"{shown(one_call)}; use fewer workers, raise the budget, {other_ways}"
        )
    return None
