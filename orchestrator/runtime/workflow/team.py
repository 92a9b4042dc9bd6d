"""A workflow's roles, and whether an envelope can pay for them."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from earmark.agents.agent import Agent
from earmark.agents.errors import SetupError
from earmark.agents.messages import Message, User
from earmark.agents.plan import Task
from earmark.agents.roles import Planner, Synthesizer, Worker
from earmark.guards import Call, Chain, Refusal
from earmark.guards.limits import narrow
from earmark.orchestrator.budget.envelope import RESERVE_PERCENT, WORKERS, Envelope, Needs, Split
from earmark.orchestrator.budget.money import Pico, shown, to_usd
from earmark.orchestrator.runtime.attempt.guarding import Quote
from earmark.orchestrator.runtime.branch import Branch
from earmark.orchestrator.runtime.workflow.estimate import LEAST_FINDINGS_CHARS, first_call
from earmark.orchestrator.runtime.workflow.tasks import Funding

_TASK_CHARS = 200
"""Stands in for a task that has not been planned yet."""


class Team(NamedTuple):
    planner: Planner
    workers: Mapping[str, Worker[Any]]
    synthesizer: Synthesizer[Any]
    rounds: int
    synthesis_s: float | None

    @property
    def members(self) -> list[Agent[Any]]:
        return [self.planner, *self.workers.values(), self.synthesizer]

    def worker(self, task: Task) -> Worker[Any]:
        return self.workers[task.role] if task.role else next(iter(self.workers.values()))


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


async def check_funding(team: Team, question: Question, root: Branch, envelope: Envelope) -> Funding:
    """Split the envelope at the models' prices. Raises, with nothing spent, if the run can't work."""
    for agent in team.members:
        root.check_models(agent)
    task, cap = question.request.text, envelope.cap
    small = None if cap is None else cap * RESERVE_PERCENT // 100
    share = None if cap is None else cap // 2 // (envelope.workers or WORKERS)
    plan = await first_call(root, team.planner, question.prompt(team.planner.brief(task, WORKERS)), small)
    brief = team.synthesizer.brief(task, ["x " * (LEAST_FINDINGS_CHARS // 2)], [])
    synthesis = await first_call(root, team.synthesizer, question.prompt(brief, attached=False), small)
    work = {
        name: await first_call(root, worker, question.prompt(worker.brief(task, "x " * (_TASK_CHARS // 2), [])), share)
        for name, worker in team.workers.items()
    }
    for agent, quote in zip(team.members, (plan, *work.values(), synthesis), strict=True):
        if refusal := quote.unpriced or await _forbidden(root, agent, quote):
            raise root.refuse(refusal)
    if root.deadline is not None and (team.synthesis_s or 0) >= root.deadline - asyncio.get_running_loop().time() > 0:
        raise SetupError("synthesis_s leaves the workers none of the deadline; lower it, or raise deadline_s.")
    least = {name: quote.hold * (2 if team.workers[name].toolbox.tools else 1) for name, quote in work.items()}
    needs = Needs(plan.hold, max(least.values()), synthesis.hold)
    if cap is None:
        return Funding(Split(0, 0, envelope.workers or WORKERS, 0), needs, least, team.rounds, team.synthesis_s)
    split = envelope.split(needs)
    if problem := _problem(envelope, split, needs, min(quote.hold for quote in work.values())):
        raise root.refuse(Refusal("envelope_too_small", problem))
    return Funding(split, needs, least, team.rounds, team.synthesis_s)


async def _forbidden(root: Branch, agent: Agent[Any], quote: Quote) -> Refusal | None:
    """Whether the limits rule out the synthesizer, in which case all that is spent before it would be wasted."""
    if not isinstance(agent, Synthesizer):
        return None
    limits = narrow(root.inherited.limits, agent.settings(root).limits)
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
