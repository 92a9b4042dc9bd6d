"""Against a real Ollama at its usual address, which .ci/with-ollama provides."""

import pytest
from pydantic import BaseModel

from earmark.agents import Agent
from earmark.orchestrator import Price, Runtime

MODEL, GREEDY = "ollama:local", {"temperature": 0}


async def test_a_model_needs_no_settings_and_is_free():
    result = await Runtime().run(
        Agent(MODEL, max_tokens=200, extra_body=GREEDY | {"stop": ["."]}), "Say hello.", "0.01"
    )
    assert (result.status, result.spent, result.calls[0].basis) == ("complete", 0, "measured") and result.output


@pytest.mark.parametrize("model", [MODEL, "openai-chat:local"])
async def test_the_output_limit_is_honoured(model):
    runtime = Runtime(clients={"openai-chat": "http://localhost:11434/v1"}, prices={model: Price("3", "15")})
    async with runtime.envelope("0.10") as run:
        reply = await run.call(model, "Tell a long story.", max_tokens=5, extra_body=GREEDY)
    assert (reply.finish, reply.usage.output_tokens) == ("cut_off", 5)
    assert 0 < run.spent <= run.calls[0].worst_case


async def test_typed_output_is_read():
    class Answer(BaseModel):
        is_blue: bool

    agent = Agent(MODEL, output_type=Answer, max_tokens=100, extra_body=GREEDY)
    assert isinstance((await Runtime().run(agent, "Is the sky blue? Answer in JSON.", "0.01")).output, Answer)
