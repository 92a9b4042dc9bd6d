"""A typed answer from any host: by its schema where that is safe, and otherwise in words."""

import json
from enum import Enum
from typing import NotRequired

import pytest
from pydantic import BaseModel, Field, create_model
from typing_extensions import TypedDict

from earmark.agents import Agent, Planner, Synthesizer, Worker
from earmark.orchestrator import Runtime, Workflow
from earmark.orchestrator.testing import ScriptedModel, use

LOCAL, WORDS = "openai-chat:local", "follows this schema"


class Quote(BaseModel):
    usd: int


def price() -> int:
    return 9


@pytest.mark.parametrize(
    ("host", "model"),
    [("vllm", "vllm:qwen3"), ("vllm", LOCAL), ("gemini", "gemini:gemini-2.5-flash"), ("groq", "groq:llama-4")],
)
async def test_tools_are_called_where_a_schema_would_rule_them_out(acting_as, host, model):
    def script(prompt):
        return {"usd": 9} if prompt.step else use("price") if prompt.tools else {"usd": 12345}

    sim, runtime = await acting_as(host, script, model)
    result = await runtime.run(Agent(model, tools=[price], output_type=Quote), "Go.", "1")
    assert (result.output, sim.rejections) == (Quote(usd=9), [])
    assert WORDS in sim.exchanges[0].prompt.instructions


@pytest.mark.parametrize(
    ("model", "tools", "enforced", "in_words"),
    [
        ("anthropic:claude-sonnet-5-6", [price], True, False),
        ("openai:gpt-5.6", [price], True, False),
        (LOCAL, [], True, True),
        ("deepseek:deepseek-v4-flash", [], False, True),
        ("anthropic:claude-3-5-haiku-latest", [], False, True),
    ],
)
async def test_a_schema_is_enforced_where_it_can_be_and_always_reaches_the_model(
    acting_as, model, tools, enforced, in_words
):
    sim, runtime = await acting_as(None, [{"usd": 9}], model)
    await runtime.run(Agent(model, tools=tools, output_type=Quote), "Go.", "1")
    prompt = sim.exchanges[0].prompt
    assert (bool(prompt.schema), WORDS in prompt.instructions) == (enforced, in_words)


async def test_a_workflow_keeps_its_plan_on_a_server_that_rejects_schemas(acting_as):
    script = lambda prompt: {"tasks": ["a", "b"]} if WORDS in prompt.instructions else "Done."  # noqa: E731
    sim, runtime = await acting_as("deepseek", script, LOCAL)
    team = Workflow(Planner(LOCAL), Worker(LOCAL), Synthesizer(LOCAL))
    results = [await runtime.run(team, "Go.", "5") for _ in range(2)]
    assert [(result.status, len(result.agents)) for result in results] == [("complete", 4)] * 2
    assert (len(sim.rejections), sum(result.spent for result in results)) == (1, sim.bill)


@pytest.mark.parametrize(("model", "rejections"), [("claude-sonnet-5-5", 0), ("claude-sonnet-7", 1)])
async def test_a_schema_past_claudes_limits_goes_in_words_and_others_are_still_enforced(acting_as, model, rejections):
    wide = create_model("Wide", **{f"field_{number}": (str | None, None) for number in range(17)})
    sim, runtime = await acting_as("anthropic", [{"field_3": "x"}, {"usd": 9}], model := f"anthropic:{model}")

    outputs = [(await runtime.run(Agent(model, output_type=kind), "Go.", "1")).output for kind in (wide, Quote)]

    assert (outputs, len(sim.rejections)) == ([wide(field_3="x"), Quote(usd=9)], rejections)
    assert WORDS in sim.exchanges[-2].prompt.instructions and sim.exchanges[-1].prompt.schema


@pytest.mark.parametrize(
    ("kind", "said", "value"),
    [
        (Quote, '<think>{"usd": 1}?</think>{"usd": 9}', Quote(usd=9)),
        (Quote, '<thinking>```json\n{"usd": 1}\n```</thinking>\n{"usd": 9}', Quote(usd=9)),
        (Quote, 'Perhaps {"usd": 1}.\n</think>\n\n{"usd": 9}', Quote(usd=9)),
        (Quote, 'Here is the {quote}:\r\n```json\r\n{"usd": 9}\r\n```\r\nAnything else?', Quote(usd=9)),
        (Quote, 'I ran\n```python\nprint({1})\n```\nand got\n```\n{"usd": 9}\n```', Quote(usd=9)),
        (Quote, 'Sure [1]: ```JSON {"usd": 9}```', Quote(usd=9)),
        (list[Quote], 'The list is [{"usd": 9}].', [Quote(usd=9)]),
        (dict[str, str], 'Here:\n```json\n{"a": "``` </think> b"}\n```', {"a": "``` </think> b"}),
        (bool, "false", False),
        (Quote, '<think>It could be {"usd": 1}', None),
        (Quote, 'Either\n```\n{"usd": 1}\n```\nor\n```\n{"usd": 2}\n```', None),
        (Quote, 'Either {"usd": 1} or {"usd": 2}.', None),
        (Quote, '{"usd": null}', None),
    ],
)
async def test_the_one_value_among_thinking_and_prose_is_the_answer(kind, said, value):
    result = await Runtime().run(Agent(ScriptedModel(said), output_type=kind, repairs=0), "Go.", "1")
    assert result.output == value


class Size(Enum):
    """How large."""

    SMALL = "very small"


class Part(TypedDict):
    name: str
    code: NotRequired[int]


class Box(BaseModel):
    parts: list[Part]


class Order(BaseModel):
    size: Size = Field(description="Of the parcel.")
    box: Box = Field(description="What goes inside.")
    count: int = 3
    note: str | None = "none"


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-5-5", "openai:gpt-5.6", "openai-chat:gpt-5.6"])
async def test_optional_fields_may_be_left_out_and_descriptions_are_shown(acting_as, model):
    said = {"size": "very Small", "box": {"parts": [{"name": "a", "code": None}]}, "count": None, "note": None}
    sim, runtime = await acting_as(model.partition(":")[0].removesuffix("-chat"), [said], model)

    result = await runtime.run(Agent(model, output_type=Order, repairs=0), "Go.", "1")

    assert result.output == Order(size=Size.SMALL, box=Box(parts=[{"name": "a"}]), count=3, note=None)
    schema = sim.exchanges[0].prompt.schema
    assert all(text in json.dumps(schema) for text in ("Of the parcel.", "How large.", "goes inside.", "default: 3"))
    for owner, name in ((schema, "count"), (schema["$defs"]["Part"], "code")):
        assert name not in owner["required"] or {"type": "null"} in owner["properties"][name]["anyOf"]
