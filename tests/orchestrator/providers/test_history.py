"""Any conversation is made acceptable to the host that gets it, with that host's opaque fields."""

import json
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from earmark.agents import Agent, Reply, ToolCall, ToolResult, ToolResults, User, dump_messages, load_messages
from earmark.agents._tools import as_tool
from earmark.orchestrator import Price, Provider, Runtime, Store
from earmark.orchestrator.gateway import Gateway, create_key
from earmark.orchestrator.testing import Fault, Say, Simulator, use

CLAUDE = "anthropic:claude-sonnet-4-6"
THINKERS = {
    "gemini": ("gemini:gemini-3.8-flash", "thought_signature"),
    "deepseek": ("deepseek:deepseek-v4-flash", '"reasoning_content": "Simulated thinking."'),
    "openrouter": ("openrouter:google/gemini-3.8-flash", "reasoning_details"),
    "mistral": ("mistral:magistral-small-latest", '"type": "thinking"'),
    "vllm": ("vllm:qwen3", "<think>Simulated thinking.</think>"),
}
HOSTS = [
    *((host, model) for host, (model, _) in THINKERS.items()),
    *(("anthropic", CLAUDE), ("openai", "openai:gpt-5.6"), ("openai", "openai-chat:gpt-5.6"), ("groq", "groq:llama-4")),
]


def stock(item: str = "") -> str:
    return "In stock. " * 400


def digging(prompt):
    if prompt.step >= 2 or not prompt.tools:
        return Say("Done.", thinking_tokens=50)
    calls = [("stock", {"item": f"{prompt.step}{item}"}) for item in "ab"]
    return Say(tool_calls=calls, thinking_tokens=3000)


def kept(exchange, mark):
    """How many of a request's messages have the mark, not counting stand-ins."""
    texts = map(json.dumps, exchange.body["messages"])
    return sum(mark in text and "skip_thought" not in text for text in texts)


def check_bill(sim, *results):
    assert not sim.rejections
    assert sum(result.spent for result in results) == sim.bill
    assert all(call.usage.input_tokens <= call.input_bound for r in results for call in r.calls if call.usage)


@pytest.mark.parametrize("max_tokens", [8_000, 30_000], ids=["plain", "streamed"])
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("host", THINKERS)
async def test_opaque_fields_go_back_in_a_tool_loop(acting_as, host, known, max_tokens):
    model, mark = THINKERS[host]
    model = model if known else "openai-chat:local"
    sim, runtime = await acting_as(host, digging, model)

    result = await runtime.run(Agent(model, tools=[stock], max_tokens=max_tokens), "Go.", "10")

    assert (result.output, kept(sim.exchanges[-1], mark)) == ("Done.", 2)
    check_bill(sim, result)


@pytest.mark.parametrize("host", THINKERS)
async def test_opaque_fields_go_back_after_clipping_and_a_handoff(acting_as, host):
    model, mark = THINKERS[host]
    too_long = Fault(400, message="prompt is too long")
    first, second = (Say(tool_calls=[("stock", {"item": item})], thinking_tokens=3000) for item in "ab")
    handoff = Say(tool_calls=[("transfer_to_clerk", {})], thinking_tokens=3000)
    sim, runtime = await acting_as(host, [first, second, too_long, handoff, "Done."], model)
    clerk = Agent(model, name="clerk", instructions="Be brief.")

    result = await runtime.run(Agent(model, tools=[stock], handoffs=[clerk], compact=False), "Go.", "10")

    assert (result.output, [kept(each, mark) for each in sim.exchanges]) == ("Done.", [0, 1, 2, 2, 3])
    assert "clipped_tool_results" in [each.kind for each in result.agents[0].adaptations]
    check_bill(sim, result)


@pytest.mark.parametrize("host", THINKERS)
async def test_opaque_fields_go_back_from_saved_messages_but_not_to_another_host(acting_as, host):
    model, mark = THINKERS[host]
    sim, runtime = await acting_as(host, digging, model)
    other, elsewhere = await acting_as("groq", "Fine.", "groq:llama-4")
    first = await runtime.run(Agent(model, tools=[stock]), "Go.", "10")
    history = load_messages(dump_messages(first.agents[0].messages))

    second = await runtime.run(Agent(model, tools=[stock]), "And now?", "10", history=history)
    await elsewhere.run(Agent("groq:llama-4"), "And now?", "10", history=history)

    assert kept(sim.exchanges[-1], mark) >= 2
    assert kept(other.exchanges[0], mark) == 0 and not other.rejections
    check_bill(sim, first, second)


async def test_signatures_go_back_after_a_resume(acting_as, tmp_path):
    model, mark = THINKERS["gemini"]
    outage = [Fault(401)]
    async with Store(tmp_path / "store.db") as store:
        script = lambda prompt: outage.pop() if outage and prompt.step == 2 else digging(prompt)  # noqa: E731
        sim, runtime = await acting_as("gemini", script, model, store=store)
        agent = Agent(model, tools=[stock])
        await runtime.run(agent, "Go.", "10", run_id="job")
        result = await runtime.run(agent, "Go.", "10", run_id="job")
    assert (result.output, len(sim.exchanges), kept(sim.exchanges[-1], mark)) == ("Done.", 4, 2)


@pytest.mark.parametrize("host", THINKERS)
async def test_opaque_fields_pass_through_a_gateway(host, tmp_path):
    model, mark = "openai-chat:local", THINKERS[host][1]
    prices = {model: Price("3", "15")}
    async with (
        Simulator(digging, host=host) as sim,
        Gateway(openai_url=sim.url, store=tmp_path / "gateway.db", prices=prices, drain_s=0) as gateway,
    ):
        await gateway.store.set_tenant("acme", budget="10")
        key = await create_key(gateway.store, "acme")
        behind = replace(Provider.built_in("openai-chat"), url=f"{gateway.url}/v1", api_key=key)
        result = await Runtime(providers=[behind], prices=prices).run(Agent(model, tools=[stock]), "Go.", "5")
    assert (result.output, kept(sim.exchanges[-1], mark)) == ("Done.", 2), result.agents[0].message
    check_bill(sim, result)


async def test_thinking_that_is_bound_to_its_history_is_left_out_once_that_changes(acting_as):
    model = "openrouter:anthropic/claude-sonnet-5.6"
    sim, runtime = await acting_as("openrouter", digging, model)
    first = await runtime.run(Agent(model, tools=[stock]), "Go.", "10")
    await runtime.run(Agent(model), "And now?", "10", history=first.agents[0].messages)
    assert [kept(each, "reasoning_details") for each in sim.exchanges] == [0, 1, 2, 0]


FOREIGN = [
    User("Is it in stock?"),
    Reply("", (ToolCall("functions.stock:0", "stock", "{}"),)),
    ToolResults((ToolResult("functions.stock:0", "Seven left."),)),
]


@pytest.mark.parametrize(("host", "model"), HOSTS)
async def test_another_hosts_tool_calls_are_accepted(acting_as, host, model):
    sim, runtime = await acting_as(host, "Done.", model)
    result = await runtime.run(Agent(model, tools=[stock]), "How many?", "10", history=FOREIGN * 2)
    assert [line.text for line in sim.exchanges[0].prompt.lines if line.role == "tool"] == ["Seven left."] * 2
    check_bill(sim, result)


@pytest.mark.parametrize("host", ["gemini", "deepseek", "mistral"])
async def test_an_unknown_servers_rules_for_history_are_learned_for_nothing(acting_as, host):
    sim, runtime = await acting_as(host, "Done.", model := "openai-chat:local")
    result = await runtime.run(Agent(model, tools=[stock]), "How many?", "10", history=FOREIGN)
    assert (result.output, result.spent) == ("Done.", sim.bill) and sim.rejections
    assert "learned_host_rule" in [each.kind for each in result.agents[0].adaptations]


@pytest.mark.parametrize(("host", "model"), HOSTS)
async def test_a_models_own_mistakes_dont_spoil_the_next_request(acting_as, host, model):
    mistakes = Say(tool_calls=[("stock", '{"item": '), ("functions.stock<|call|>", {}), ("stock", "[1]")])
    sim, runtime = await acting_as(host, [mistakes, " ", "Done."], model)
    result = await runtime.run(Agent(model, tools=[stock]), "Go.", "10")
    assert result.output == "Done."
    check_bill(sim, result)


ids = st.sampled_from(["", "a", "call_0", "functions.stock:0", "abcDEF123", "x" * 90])
texts = st.sampled_from(["", " ", "Words."])
calls = st.builds(ToolCall, ids, st.sampled_from(["stock", "", "a.b"]), st.sampled_from(["", "{}", "{", "NaN"]))
histories = st.lists(
    st.builds(User, texts)
    | st.builds(Reply, texts, st.lists(calls, max_size=3).map(tuple), st.sampled_from(["complete", "paused"]))
    | st.builds(ToolResults, st.lists(st.builds(ToolResult, ids, texts), max_size=3).map(tuple)),
    max_size=6,
)


@pytest.mark.parametrize(("host", "model"), HOSTS)
async def test_any_history_is_accepted(acting_as, host, model):
    examples = []
    settings(max_examples=40, suppress_health_check=list(HealthCheck))(given(histories)(lambda h: examples.append(h)))()
    sim, runtime = await acting_as(host, "Done.", model)
    agent = Agent(model, tools=[stock])
    check_bill(sim, *[await runtime.run(agent, "Go.", "10", history=history) for history in examples])


@pytest.mark.parametrize(("host", "model"), HOSTS)
async def test_a_tool_with_alternatives_at_the_top_of_its_schema_works(acting_as, host, model):
    by_item = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
    by_codes = {"properties": {"codes": {"type": "array"}}, "required": ["codes"]}
    schema = {"anyOf": [{"$ref": "#/$defs/item"}, by_codes], "$defs": {"item": by_item}}
    sim, runtime = await acting_as(host, [use("stock", item="a"), "Done."], model)

    result = await runtime.run(Agent(model, tools=[replace(as_tool(stock), parameters=schema)]), "Go.", "10")

    [sent] = sim.exchanges[0].body["tools"]
    sent = sent.get("input_schema") or sent.get("function", sent)["parameters"]
    assert sent["properties"] == {"item": {"type": "string"}, "codes": {"type": "array", "items": {}}}
    assert (result.output, sent["required"]) == ("Done.", [])
    check_bill(sim, result)
