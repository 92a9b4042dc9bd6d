"""Run a command with a simulated Anthropic in place of the real one. It needs no key and spends no money.

    python examples/without_a_key.py python first_agent.py

The simulated model follows a script that suits the tutorial. It doesn't understand the question.
"""

import asyncio
import os
import signal
import sys

from earmark.orchestrator.testing import Move, Prompt, Rates, Simulator, use

SONNET = Rates("2", "10")


async def script(prompt: Prompt) -> Move:
    if prompt.task.startswith("Plan this task"):
        await asyncio.sleep(3)  # long enough to try stopping a service in the middle of a run
        return {"tasks": ["Find the price", "Find the efficiency"]}
    if prompt.schema:
        return {"buy": True, "reasons": [line for line in prompt.text.splitlines() if line.startswith("[notes]")]}
    if "search" in prompt.tools:
        return prompt.lines[-1].text if prompt.step else use("search", query=prompt.task.split()[-1].strip("?."))
    return "A simulated answer."


async def main(command: list[str]) -> int:
    print("SIMULATED: the replies are scripted and no money is spent.", file=sys.stderr)
    async with Simulator(script, rates=SONNET) as simulator:
        settings = {"ANTHROPIC_BASE_URL": simulator.url, "ANTHROPIC_API_KEY": "simulated"}
        process = await asyncio.create_subprocess_exec(*command, env=os.environ | settings)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command, whose calls may still be in flight
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        return await process.wait()


if len(sys.argv) > 1:
    sys.exit(asyncio.run(main(sys.argv[1:])))
print(__doc__)
