"""No tool can end the process, or keep a finished answer from coming back."""

import argparse
import asyncio
import subprocess
import sys
import threading

import pytest

from earmark.agents import Agent, Planner, Synthesizer, Worker, tool
from earmark.orchestrator import Runtime, Workflow
from earmark.orchestrator.testing import Say, ScriptedModel


def calling(name, times=1):
    def script(prompt):
        if prompt.schema:
            return {"tasks": ["One"]}
        return prompt.lines[-1].text if prompt.step or not prompt.tools else Say(tool_calls=[(name, {})] * times)

    return ScriptedModel(script)


def exits() -> str:
    return argparse.ArgumentParser().parse_args(["--nonsense"])


async def exits_async() -> str:
    sys.exit(2)


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("function", [exits, exits_async])
def test_system_exit_is_a_tool_error(function, times):
    model = calling(function.__name__, times)
    workflow = Workflow(Planner(model), Worker(model, tools=[function]), Synthesizer(model))
    result = Runtime().run_sync(workflow, "Go.", "1")
    assert (result.status, result.agents[1].output) == ("complete", "SystemExit: 2")


@pytest.mark.parametrize("where", ["check", "system_prompt", "guard", "listener", "observer"])
def test_system_exit_in_other_code_of_the_application_ends_at_most_its_agent(where, books):
    def leave(*_):
        sys.exit(2)

    model, calls = calling(""), iter(range(100))
    worker = Worker(model)
    worker.check = leave if where == "check" else worker.check
    if where == "system_prompt":
        worker.system_prompt = lambda context: leave() if context.agent == "worker-1" else ""
    books.settled = lambda settlement, run: where == "observer" and next(calls) == 1 and leave()
    guard = lambda call: leave() if where == "guard" and call.role == "worker" else None  # noqa: E731
    runtime = Runtime(guards=[guard], observer=books, listeners=[leave] * (where == "listener"))
    result = runtime.run_sync(Workflow(Planner(model), worker, Synthesizer(model)), "Go.", "1")
    assert result.agents[-1].completed
    assert result.agents[1].completed == (where == "listener")


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
async def test_tool_that_swallows_its_cancellation_is_left_behind(limit):
    released = asyncio.Event()

    @tool(timeout_s=0.01 if limit == "timeout" else None)
    async def stubborn() -> str:
        while not released.is_set():
            try:
                await released.wait()
            except asyncio.CancelledError:
                continue
        return "Too late."

    deadline_s = 0.5 if limit == "deadline" else None
    result = await Runtime().run(Agent(calling("stubborn"), tools=[stubborn]), "Go.", "1", deadline_s=deadline_s)
    released.set()
    assert result.agents[0].stop_reason == ("completed" if limit == "timeout" else "deadline_exceeded")
    assert limit == "deadline" or "did not finish" in result.output


async def test_run_with_a_store_ends_while_tools_block_every_thread_of_the_loop(tmp_path):
    released = threading.Event()

    @tool(timeout_s=0.05)
    async def blocked() -> bool:
        return await asyncio.to_thread(released.wait, 60)

    agent, runtime = Agent(calling("blocked", 40), tools=[blocked]), Runtime(store=tmp_path / "runs.db")
    try:
        async with asyncio.timeout(30):
            results = [await runtime.run(agent, "Go.", "1", run_id="run_1") for _ in range(2)]
    finally:
        released.set()
    assert [result.status for result in results] == ["complete"] * 2


PROGRAM = """
import asyncio, time
from earmark.agents import Agent, tool
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import Say, ScriptedModel

@tool(timeout_s=0.05)
async def blocked() -> None:
    await asyncio.to_thread(time.sleep, 600)

@tool(timeout_s=0.05)
async def stubborn() -> None:
    while True:
        try:
            await asyncio.sleep(600)
        except BaseException:
            pass

model = ScriptedModel([Say(tool_calls=[("blocked", {}), ("stubborn", {})]), "The answer."])
print(Runtime().run_sync(Agent(model, tools=[blocked, stubborn]), "Go.", "1").output)
"""


def test_run_sync_returns_and_the_process_ends_with_tools_still_stuck():
    done = subprocess.run([sys.executable, "-P", "-c", PROGRAM], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "The answer.\n", "")
