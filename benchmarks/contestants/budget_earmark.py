"""Earmark's own workflow. It is told the envelope, and nothing about what a call will cost."""

from team import AT_ONCE, CAP, GOAL, INSTRUCTIONS, MODEL, REPLY_TOKENS, RESERVE, dig

from earmark.agents import Planner, Synthesizer, Worker
from earmark.orchestrator import Envelope, Runtime, Workflow


async def workflow():
    model = f"anthropic:{MODEL}"
    team = Workflow(
        Planner(model, max_tokens=REPLY_TOKENS),
        Worker(model, instructions=INSTRUCTIONS, tools=[dig], max_tokens=REPLY_TOKENS),
        Synthesizer(model, max_tokens=REPLY_TOKENS),
    )
    async with Runtime() as runtime:
        result = await runtime.run(team, GOAL, Envelope(CAP, planner="0.40", reserve=RESERVE, workers=AT_ONCE))
    mechanism = f'Envelope("{CAP}", planner="0.40", reserve="{RESERVE}", workers={AT_ONCE})'
    return {"answer": result.output, "mechanism": mechanism}
