"""Subclass the three roles, and run them inside one envelope."""

from pydantic import BaseModel
from scripts import research, simulated

from earmark.agents import Context, Planner, Synthesizer, Worker
from earmark.orchestrator import Envelope, Runtime, Workflow

ARCHIVE = {"efficiency": "It gives 2.1 units of heat per unit of power.", "price": "It costs $9,000 installed."}


async def search(topic: str) -> str:
    """Search the archive."""
    return f"[archive] {ARCHIVE.get(topic, 'Nothing.')}"


class Verdict(BaseModel):
    buy: bool
    reasons: list[str]


class BuyingPlanner(Planner):
    def brief(self, task: str, affordable: int) -> str:
        return super().brief(task, affordable) + " One task must be about the price."


class Researcher(Worker):
    instructions = "Answer one question. Cite your sources."
    tools = (search,)
    max_tokens = 1200


class Adviser(Synthesizer[Verdict]):
    output_type = Verdict

    def check(self, output: Verdict, context: Context) -> None:
        if not output.reasons:
            raise ValueError("Give at least one reason.")


model = simulated(research)  # with a key: model = "anthropic:claude-sonnet-5-6"
workflow = Workflow(BuyingPlanner(model), Researcher(model), Adviser(model))
envelope = Envelope("2.50", planner="0.40", reserve="0.30", workers=4)
result = Runtime().run_sync(workflow, "Should I buy a heat pump?", envelope)

print(repr(result.output))
for agent in result.agents:
    print(f"{agent.path:12} ${agent.spent:.4f} of ${agent.share:.2f}  {agent.stop_reason}")
print(f"{result.status}: ${result.spent:.4f} of ${result.budget:.2f}")
