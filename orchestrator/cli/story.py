"""The demo's teams, and the scripts that their simulated model follows. Every fact in them is made up."""

import random
import re
from typing import Any, NamedTuple

from earmark.agents import Agent, Planner, Synthesizer, Worker
from earmark.guards import Limits
from earmark.orchestrator import Envelope, Workflow
from earmark.orchestrator.testing import Fault, Prompt, Say, use

MODEL = "anthropic:claude-sonnet-4-6"
TASK = "Should a cold-climate house move from gas to a heat pump?"
ENVELOPE = Envelope("2.50", planner="0.40", reserve="0.30", workers=4)

FINISHES, LOOPS, TIMES_OUT, RUNS_OUT = TASKS = (
    "Find the efficiency in cold weather",
    "Find the rebates on offer",
    "Find the cost of installing one",
    "Read every owner's review",
)
_PAGES = {
    "efficiency": "At -15 °C a cold-climate model gives 2.1 units of heat for each unit of power.",
    "rebates": "The rebate portal lists a grant of $2,000, and its other pages are down.",
    "installation": "Installing one costs $9,000 to $14,000.",
}


async def search(query: str, page: int = 1) -> str:
    """Search the archive."""
    return "Found: " + _PAGES.get(query, f"Owner {page} reports bills {8 + 3 * page}% lower than with gas.")


class Researcher(Worker):
    instructions = "Answer one question from the archive. " + "A long briefing, to make each call cost more. " * 900
    tools = (search,)
    max_tokens = 1200


def workflow() -> Workflow[str]:
    impatient = Researcher(MODEL, name="impatient", limits=Limits(call_timeout_s=1.5, backoff_s=0.1))
    return Workflow(Planner(MODEL), [Researcher(MODEL), impatient], Synthesizer(MODEL))


class Script:
    def __init__(self, pace_s: float) -> None:
        self._pace_s, self._hangs = pace_s, 2

    def __call__(self, prompt: Prompt) -> Say | Fault:
        say = self._say(prompt)
        if prompt.task.endswith(TIMES_OUT) and self._hangs:
            self._hangs -= 1
            return Fault("hang", say)
        say.delay_s = self._pace_s
        return say

    def _say(self, prompt: Prompt) -> Say:
        facts = list(dict.fromkeys(re.findall(r"Found: (.*)", prompt.text)))
        if prompt.schema:
            roles = {task: "impatient" if task == TIMES_OUT else "researcher" for task in TASKS}
            tasks = ", ".join(f'{{"task": "{task}", "role": "{role}"}}' for task, role in roles.items())
            return Say(f'{{"tasks": [{tasks}]}}', thinking_tokens=900)
        if prompt.task.startswith("Task:"):
            gaps = re.findall(r"- (.*) \(stopped early", prompt.task)
            lines = ["Probably yes. What the workers found:", *(f"- {fact}" for fact in facts)]
            return Say("\n".join([*lines, f"Left unfinished: {'; '.join(gaps).lower()}."]), thinking_tokens=1500)
        if prompt.task.endswith(LOOPS) and prompt.tools:
            say = use("search", query="rebates")
        elif prompt.task.endswith(RUNS_OUT) and prompt.tools:
            say = use("search", query="reviews", page=prompt.step + 1)
            say.thinking_tokens = 1100
        elif not prompt.step:
            say = use("search", query="efficiency" if prompt.task.endswith(FINISHES) else "installation")
        else:
            say = Say("\n".join(f"Found: {fact}" for fact in facts))
        return say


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


class Week:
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
