"""Each model is given settings that it accepts."""

import pytest

from earmark.agents import Agent
from earmark.orchestrator import SetupError
from earmark.orchestrator.testing import Fault, Say, use

SONNET, HAIKU, GPT = "anthropic:claude-sonnet-5-6", "anthropic:claude-haiku-4-5", "openai:gpt-5.6"
OLDER = "anthropic:claude-sonnet-4-6"
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def stock(item: str = "") -> str:
    return "Seven."


def effort_in(body):
    holder = body.get("output_config") or body.get("reasoning") or {}
    return holder.get("effort") or body.get("reasoning_effort") or body.get("thinking", {}).get("type")


def down(name):
    return lambda prompt: Fault(529) if prompt.model == name.partition(":")[2] else "Done."


@pytest.mark.parametrize(
    ("model", "asked", "sent"),
    [
        (HAIKU, "high", None),
        (SONNET, "none", "low"),
        (OLDER, "none", "disabled"),
        (OLDER, "xhigh", "high"),
        ("anthropic:claude-sonnet-5-5", "none", "between_tools"),
        ("anthropic:claude-sonnet-7", "none", "low"),
        ("anthropic:claude-opus-4-20250514", "high", None),
        ("anthropic:us.anthropic.claude-haiku-4-5-20251001-v1:0", "high", None),
        ("anthropic:claude-opus-4-5@20251101", "max", "high"),
        ("openrouter:anthropic/claude-haiku-4.5", "high", None),
        ("openrouter:anthropic/claude-3.7-sonnet:thinking", "high", None),
        ("openai:gpt-4.1-mini", "low", None),
        ("openai:ft:gpt-4o-2024-08-06:acme::x1", "low", None),
        ("openai:gpt-5-mini-2025-08-07", "none", "minimal"),
        ("openai:openai.gpt-5.5", "max", "xhigh"),
        (GPT, "minimal", "low"),
        ("openai:gpt-6-luna", "none", "none"),
        ("openai:gpt-8-sol", "none", "low"),
        ("groq:openai/gpt-oss-120b", "max", "high"),
        ("ollama:gpt-oss:20b", "none", "low"),
        ("gemini:gemini-3-pro-preview", "medium", "low"),
        ("mistral:mistral-small-latest", "low", "high"),
        ("openai-chat:local", "xhigh", "xhigh"),
    ],
)
async def test_effort_becomes_the_nearest_that_the_model_takes(acting_as, model, asked, sent):
    sim, runtime = await acting_as("openai" if model.startswith("openai") else "anthropic", "Done.", model)
    result = await runtime.run(Agent(model, effort=asked), "Go.", "5")
    assert (result.output, [effort_in(each.body) for each in sim.exchanges]) == ("Done.", [sent])


@pytest.mark.parametrize(
    ("model", "options", "sent"),
    [
        (OLDER, {}, 1),
        (OLDER, {"extra_body": {"thinking": {"type": "enabled", "budget_tokens": 1024}}}, None),
        (SONNET, {}, None),
        (GPT, {}, None),
        (GPT, {"effort": "none"}, 1.5),
        ("openai-chat:local", {}, 1.5),
    ],
)
async def test_a_temperature_is_sent_where_it_is_taken(acting_as, model, options, sent):
    sim, runtime = await acting_as(None, "Done.", model)
    await runtime.run(Agent(model, temperature=1.5, **options), "Go.", "5")
    assert sim.exchanges[0].body.get("temperature") == sent


async def test_a_temperature_goes_with_a_version_of_the_messages_api_that_has_one(serve):
    sim, runtime = await serve()
    async with runtime.envelope("1") as run:
        await run.call(OLDER, "Go.", temperature=0)
    assert sim.exchanges[0].headers["anthropic-version"] == "2023-06-01"


async def test_a_smaller_model_of_the_same_host_gets_only_what_it_accepts(acting_as):
    extra = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}, "metadata": {"user_id": "u"}}
    sim, runtime = await acting_as("anthropic", down(SONNET), SONNET, HAIKU)
    agent = Agent(SONNET, effort="high", max_tokens=100_000, extra_body=extra, fallbacks=[HAIKU])

    result = await runtime.run(agent, "Go.", "10")

    assert (result.output, sim.rejections) == ("Done.", [])
    assert (sim.exchanges[-1].body["metadata"], sim.exchanges[-1].body["max_tokens"]) == ({"user_id": "u"}, 64_000)


async def test_one_vendors_fields_and_hosted_tools_dont_reach_another(acting_as):
    sim, runtime = await acting_as("openai", down(SONNET), SONNET, GPT)
    options = {"extra_body": {"inference_geo": "global"}, "hosted_tools": [SEARCH], "tool_choice": "web_search"}

    result = await runtime.run(Agent(SONNET, ceiling="0.50", fallbacks=[GPT], **options), "Go.", "10")

    last = sim.exchanges[-1]
    assert result.output == "Done." and not last.body.keys() & {"inference_geo", "tools", "tool_choice"}
    assert "not available now: web_search" in last.prompt.instructions and not result.calls[-1].declared


async def test_tools_on_chat_completions_turn_reasoning_off(acting_as):
    sim, runtime = await acting_as("openai", [use("stock"), "Done."], model := "openai-chat:gpt-5.6")
    assert (await runtime.run(Agent(model, tools=[stock]), "Go.", "5")).output == "Done."
    assert not sim.rejections


@pytest.mark.parametrize(
    ("model", "options", "remedy"),
    [
        ("openai-chat:gpt-5.6", {"effort": "high"}, "use openai:gpt-5.6"),
        (SONNET, {"fallbacks": ["openai-chat:gpt-6.1-sol"]}, "use openai:gpt-6.1-sol"),
        (SONNET, {"fallbacks": [HAIKU], "extra_body": {"inference_geo": "us"}}, "use a later model"),
        (SONNET, {"tool_choice": "stok"}, "use auto, required, stock"),
        (SONNET, {"temperature": "0.2"}, "a number from 0 to 2"),
        (SONNET, {"temperature": float("nan")}, "a number from 0 to 2"),
        (SONNET, {"stop": [""]}, "none of them empty"),
    ],
)
async def test_a_conflict_is_reported_before_anything_is_sent(acting_as, model, options, remedy):
    sim, runtime = await acting_as(None, "Done.", model, *options.get("fallbacks", ()))
    with pytest.raises(SetupError, match=remedy):
        await runtime.run(Agent(model, tools=[stock], **options), "Go.", "5")
    assert not sim.exchanges


@pytest.mark.parametrize(
    ("model", "choice", "sent"),
    [
        (OLDER, "required", {"type": "any"}),
        (OLDER, "stock", {"type": "tool", "name": "stock"}),
        (GPT, "required", "required"),
        (GPT, "stock", {"type": "function", "name": "stock"}),
        ("openai-chat:local", "stock", {"type": "function", "function": {"name": "stock"}}),
        (GPT, "auto", None),
    ],
)
async def test_a_tool_is_forced_for_the_first_step_only(acting_as, model, choice, sent):
    sim, runtime = await acting_as(None, [use("stock"), "Done."], model)
    await runtime.run(Agent(model, tools=[stock], tool_choice=choice), "Go.", "5")
    assert [each.body.get("tool_choice") for each in sim.exchanges] == [sent, None]


@pytest.mark.parametrize(("host", "model"), [("anthropic", SONNET), ("deepseek", "deepseek:deepseek-v4-flash")])
async def test_a_model_that_cant_be_forced_is_asked_in_words(acting_as, host, model):
    sim, runtime = await acting_as(host, [use("stock"), "Done."], model)
    await runtime.run(Agent(model, tools=[stock], tool_choice="stock"), "Go.", "5")
    assert "call the tool stock" in sim.exchanges[0].prompt.instructions and not sim.rejections


async def test_a_forced_choice_does_not_block_a_write_up(acting_as):
    sim, runtime = await acting_as(None, lambda prompt: use("stock") if prompt.tools else "So far: seven.", OLDER)
    result = await runtime.run(Agent(OLDER, tools=[stock], tool_choice="required", max_steps=1), "Go.", "5")
    assert (result.output, sim.exchanges[-1].body["tool_choice"]) == ("So far: seven.", {"type": "none"})


@pytest.mark.parametrize(
    ("model", "field"),
    [(OLDER, "stop_sequences"), ("openai-chat:local", "stop"), (GPT, None), ("openai-chat:o3", None)],
)
async def test_a_reply_ends_at_a_stop_sequence_on_every_model(acting_as, model, field):
    sim, runtime = await acting_as(None, [Say("One, E, two. THE END Three."), "One, E", "One, E, two. THE END"], model)
    async with runtime.envelope("5") as run:
        texts = [(await run.call(model, "Count.", stop="THE END")).text]
        for _ in range(2):
            async with run.stream(model, "Count.", stop=["THE END", "END"]) as stream:
                texts.append("".join([text async for text in stream]))
    assert texts == ["One, E, two. ", "One, E", "One, E, two. "] and run.spent == sim.bill
    assert sim.exchanges[0].body.keys() & {"stop", "stop_sequences"} == {field} - {None}


async def test_a_direct_calls_fallback_is_checked_before_any_spend(serve, claude):
    sim, runtime = await serve()
    async with runtime.envelope("1") as run:
        with pytest.raises(SetupError, match="inference_geo"):
            await run.call(claude, "Go.", extra_body={"inference_geo": "us"}, fallbacks=["anthropic:claude-haiku-4-5"])
    assert sim.exchanges == []
