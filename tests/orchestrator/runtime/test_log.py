import logging
import subprocess
import sys

import structlog

from earmark.agents import Agent, Context
from earmark.guards import Progress, Refusal
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import Fault, Say, ScriptedModel

IDENTITY = {"run_id": "r1", "tenant": "acme", "feature": "report"}

QUIET = """
import logging, structlog
from earmark.agents import Agent
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import ScriptedModel

statuses = [Runtime().run_sync(Agent(ScriptedModel()), "Go.", usd).status for usd in ("1", "0")]
assert statuses == ["complete", "failed"]
assert not logging.root.handlers and not structlog.is_configured()
"""


async def eventful(**options):
    async def dig(word: str, context: Context) -> str:
        context.report(Progress.FILES_CHANGED, "PRIVATE note")
        return "PRIVATE result"

    moves = [Fault(503, retry_after_s=0, message="PRIVATE echo"), Say("PRIVATE reply", [("dig", {"word": "PRIVATE"})])]
    agent = Agent(ScriptedModel(moves), instructions="PRIVATE instructions", tools=[dig])
    runtime = Runtime(guards=[lambda call: Refusal("enough", call.prompt) if call.step else None], **options)
    async with runtime.stream(agent, "PRIVATE task", "1", **IDENTITY) as run:
        await run.result()


def test_the_library_is_quiet_and_configures_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-c", QUIET], capture_output=True, text=True, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


async def test_every_line_has_the_runs_identity_and_none_of_its_text():
    capture = structlog.testing.LogCapture()
    await eventful(logger=structlog.wrap_logger(None, [capture]))
    assert {"held", "settled", "tool_finished", "refused", "run_ended"} <= {line["event"] for line in capture.entries}
    assert all(line.items() >= IDENTITY.items() and line["agent"] for line in capture.entries)
    assert "PRIVATE" not in str(capture.entries)


async def test_a_host_that_uses_standard_logging_gets_the_same_lines(caplog):
    caplog.set_level(logging.DEBUG, "earmark")
    await eventful()
    assert len(caplog.messages) > 10
    assert all(f"{key}={value!r}" in line for line in caplog.messages for key, value in IDENTITY.items())
    assert "PRIVATE" not in caplog.text


async def test_only_refusals_and_breaches_are_warnings(caplog):
    caplog.set_level(logging.WARNING, "earmark")
    model = ScriptedModel(["Fine.", Say("Dear.", input_tokens=100_000)])
    for usd in ("1", "1", "0"):
        await Runtime().run(Agent(model), "Go.", usd)
    assert [line.split()[0] for line in caplog.messages] == ["event='settled'", "event='refused'"]
