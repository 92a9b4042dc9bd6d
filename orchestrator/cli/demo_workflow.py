"""The workflow of `earmark demo`, and the script of its simulated model. Every fact in it is made up."""

import re

from earmark.agents import Planner, Synthesizer, Worker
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


class DemoScript:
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
