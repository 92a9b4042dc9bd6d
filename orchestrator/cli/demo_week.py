"""The features and tenants of `earmark demo --week`, and the script of their simulated model."""

import random
from typing import Any, NamedTuple

from earmark.agents import Agent, Planner, Synthesizer
from earmark.orchestrator import Envelope, Workflow
from earmark.orchestrator.cli.demo_workflow import ENVELOPE, MODEL, Researcher, search
from earmark.orchestrator.testing import Fault, Prompt, Say


class Feature(NamedTuple):
    """Something that the simulated product does."""

    name: str
    work: Workflow[str] | Agent[str]
    envelope: Envelope
    tasks: tuple[int, int]
    """The fewest and the most that a plan has."""
    pages: tuple[int, ...]
    """How many pages a worker may have to read, each as likely as the next."""
    weight: int
    """How often it is used, next to the others."""


def features() -> list[Feature]:
    team = Workflow(Planner(MODEL, max_tokens=2000), Researcher(MODEL), Synthesizer(MODEL, max_tokens=3000))
    assistant = Agent(MODEL, name="assistant", instructions=Researcher.instructions, tools=(search,), max_tokens=1200)
    tight = Envelope("1.00", planner="0.10", reserve="0.15", workers=3)
    return [
        Feature("research", team, ENVELOPE, (3, 4), (1, 2, 2, 3, 3, 4, 4, 5, 5, 5, 6, 6, 3, 2, 4, 12), 3),
        Feature("contract-review", team, tight, (3, 3), (1, 1, 1, 1, 2, 2, 2, 2, 2, 5), 3),
        Feature("digest", team, Envelope("2.00", workers=2), (2, 2), (1, 1, 2), 2),
        Feature("support", assistant, Envelope("0.30"), (1, 1), (1, 1, 1, 2, 2, 3), 4),
    ]


TRIAL = "trial-2210"
TENANTS = {"acme": 8, "northwind": 6, "globex": 4, "initech": 3, TRIAL: 2}
"""How often each starts a run, next to the others."""
_TROUBLES = ("overloaded", "server_error", "no_usage", "loop", "breach", "no_synthesis", "server_error", "outage")
_RUNS_PER_TROUBLE = 7
_TOKENS_PER_S = 70


class WeekScript:
    """The script of many runs, one after another, and their clock. Time passes as the model writes."""

    def __init__(self, now: float, *, faults: bool) -> None:
        self.now, self._faults = now, faults
        self._pages: dict[str, int] = {}
        self._trouble = ""
        self._dice = random.Random(0)

    def begin(self, number: int, feature: Feature, at: float) -> None:
        self.now, self._dice = max(self.now + 1, at), random.Random(number)
        parts = range(1, self._dice.randint(*feature.tasks) + 1)
        self._pages = {f"Look into part {part}": self._dice.choice(feature.pages) for part in parts}
        turn, phase = divmod(number, _RUNS_PER_TROUBLE)
        self._trouble = _TROUBLES[turn % len(_TROUBLES)] if self._faults and not phase else ""

    def __call__(self, prompt: Prompt) -> Say | Fault:
        is_synthesis = prompt.task.startswith("Task:")
        task = next((task for task in self._pages if prompt.task.endswith(task)), next(iter(self._pages)))
        is_first_worker = not (prompt.schema or is_synthesis) and task == next(iter(self._pages))
        thought: dict[str, Any] = {"thinking_tokens": self._dice.randint(300, 900)}
        if prompt.schema:
            say = Say('{"tasks": ["' + '", "'.join(self._pages) + '"]}', **thought)
        elif is_synthesis:
            say = Say("A simulated answer, from what the workers found.", output_tokens=self._dice.randint(900, 2400))
        elif prompt.tools and is_first_worker and self._trouble == "loop":
            say = Say(tool_calls=[("search", {"query": "rebates"})], thinking_tokens=80)
        elif prompt.tools and prompt.step < self._pages[task]:
            say = Say(tool_calls=[("search", {"query": "reviews", "page": prompt.step + 1})], **thought)
        else:
            say = Say(f"Simulated findings from {prompt.step} pages.", **thought)
        at_work = sum(pages >= prompt.step for pages in self._pages.values())
        at_once = 1 if prompt.schema or is_synthesis else max(1, at_work)
        self.now += (say.output_tokens or say.thinking_tokens) / _TOKENS_PER_S / at_once
        if self._trouble == "outage" or (self._trouble == "no_synthesis" and is_synthesis):
            return Fault(503)
        return self._spoil(say) if is_first_worker and prompt.step == 1 else say

    def _spoil(self, say: Say) -> Say | Fault:
        faults = {"overloaded": Fault(529), "server_error": Fault(500, say), "no_usage": Fault("no_usage", say)}
        if self._trouble == "breach":
            say.input_tokens = 60_000
        elif fault := faults.get(self._trouble):
            self._trouble = ""
            return fault
        return say
