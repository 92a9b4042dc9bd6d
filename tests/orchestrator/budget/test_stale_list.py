import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, sys, time
from earmark.agents import Agent
from earmark.orchestrator import Runtime
from earmark.orchestrator.planning import list_status
from earmark.orchestrator.testing import Simulator

then = time.mktime(list_status().as_of.timetuple()) + int(sys.argv[1]) * 86_400
time.time = lambda: then

async def main():
    async with Simulator() as sim:
        for model in ("anthropic:claude-sonnet-4-6", "anthropic:claude-haiku-4-5"):
            print((await Runtime(clients={"anthropic": sim.url}).run(Agent(model), "Go.", "1")).status)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("days", "options", "warnings"), [(5, [], 0), (120, [], 1), (120, ["-Walways"], 1), (120, ["-Werror"], 0)]
)
def test_an_old_list_gives_one_warning_and_never_fails_a_run(days, options, warnings):
    ran = subprocess.run([sys.executable, *options, "-c", PROGRAM, str(days)], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr.count("earmark prices --update")) == ("complete\n" * 2, warnings), ran.stderr
