import json

import pytest
from pydantic import BaseModel, field_validator

from earmark.agents import Agent
from earmark.orchestrator import Runtime, events
from earmark.orchestrator._wire.chat_streams import ChatStream
from earmark.orchestrator.testing import Fault, Say, ScriptedModel


class Report(BaseModel):
    title: str
    points: list[str] = []

    @field_validator("title")
    @classmethod
    def two_words(cls, title):
        return title.split()[1] and title


REPORT = {"title": "Scandinavian heat pumps", "points": ["They work at -25 °C.", "They halve the bill."]}


async def streamed(runtime, agent, kind):
    async with runtime.stream(agent, "Go.", "5") as run:
        return [event async for event in run if isinstance(event, kind)], await run.result()


async def test_a_typed_answer_comes_as_it_grows(serve, model):
    simulator, runtime = await serve([Fault("drop", Say('{"title": "Lost attempt", "points": []}')), REPORT])
    partials, result = await streamed(runtime, Agent(model, output_type=Report), events.PartialOutput)
    partials = [each for each in partials if each.call_id == result.calls[-1].call_id]
    assert len(partials) > 3 and partials[0].output is None and REPORT["title"].startswith(partials[0].data["title"])
    assert isinstance(partials[2].output, Report) and len(partials[2].output.points) < 2
    assert partials[-1].data == REPORT and partials[-1].output == result.output and not simulator.rejections


async def test_a_long_list_is_read_a_logarithmic_number_of_times_and_ends_whole():
    numbers = list(range(8_000))
    agent = Agent(ScriptedModel([{"value": numbers}]), output_type=list[int], max_tokens=30_000)
    partials, _ = await streamed(Runtime(), agent, events.PartialOutput)
    assert partials[-1].output == partials[-1].data == numbers and 50 < len(partials) < 250


async def test_a_continued_answer_goes_on_growing():
    text = json.dumps(REPORT)
    model = ScriptedModel([Say(text[:50] * 2, output_tokens=200), text[50:]])
    partials, result = await streamed(Runtime(), Agent(model, output_type=Report, max_tokens=100), events.PartialOutput)
    assert partials[-1].output == result.output == Report(**REPORT)


@pytest.mark.parametrize(
    ("name", "extra"), [("anthropic:claude-sonnet-4-6", None), ("openai:simulated", {"reasoning": {"summary": "auto"}})]
)
async def test_thinking_comes_apart_from_the_text(serve, name, extra):
    _, runtime = await serve([Say("Yes.", thinking_tokens=40)])
    deltas, _ = await streamed(runtime, Agent(name, extra_body=extra), events.Delta)
    assert "".join(each.text for each in deltas if isinstance(each, events.ThinkingDelta)) == "Simulated thinking."
    assert "".join(each.text for each in deltas if isinstance(each, events.TextDelta)) == "Yes."


@pytest.mark.parametrize(
    "deltas",
    [
        [{"reasoning_content": "Let me "}, {"reasoning_content": "see.", "reasoning": "see."}, {"content": "Yes."}],
        [{"content": letter} for letter in "<think>Let me see.</think>\nYes."],
        [{"content": [{"type": "thinking", "thinking": [{"text": "Let me see."}]}]}, {"content": "Yes."}],
    ],
)
def test_each_form_of_thinking_in_chat_is_read(deltas):
    stream, text, thinking = ChatStream(), "", ""
    for delta in deltas:
        text += stream.feed({"choices": [{"delta": delta}]})
        thinking, stream.thinking = thinking + stream.thinking, ""
    assert (thinking, text) == ("Let me see.", "Yes.")
