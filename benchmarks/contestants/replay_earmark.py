"""Run an agent with recorded tools for each line of input, and print what came of it. It suits any version."""

import json
import sys

from earmark.agents import Agent, Tool
from earmark.orchestrator import Runtime


def recorded_tool(name, calls):
    results = iter([result for called, _, result in calls if called == name])

    async def run(_arguments, _context):
        return next(results)

    return Tool(name=name, description=f"Run {name}.", parameters={"type": "object"}, run=run)


if __name__ == "__main__":
    for run in map(json.loads, sys.stdin):
        calls = [call for turn in run["turns"] for call in turn["calls"]]
        tools = [recorded_tool(name, calls) for name in sorted({name for name, *_ in calls})]
        agent = Agent(run["model"], instructions=run["instructions"], tools=tools)
        result = Runtime().run_sync(agent, run["task"], run["budget"])
        kinds = sorted({each.kind for each in result.adaptations})
        print(json.dumps({"status": result.status, "answered": bool(result.output), "adaptations": kinds}), flush=True)
