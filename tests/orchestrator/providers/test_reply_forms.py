"""The forms in which other servers write text, tool calls, usage and errors."""

import json
from contextlib import AsyncExitStack
from decimal import Decimal

import pytest
from aiohttp import web

from earmark.agents import Agent
from earmark.guards import Limits
from earmark.orchestrator import Price, Runtime, Stopped
from earmark.orchestrator.testing import Fault, Say
from earmark.orchestrator.testing._simulator.listener import listen

CHAT, RESPONSES = "openai-chat:local", "openai:local"
USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
COST = Decimal("0.0006")


@pytest.fixture
async def answering():
    """A runtime whose server gives these answers in turn: a body, a list of events, or a status with a body."""
    async with AsyncExitStack() as stack:

        async def start(*answers):
            requests = []

            async def respond(request):
                requests.append(await request.json())
                answer = answers[min(len(requests), len(answers)) - 1]
                if isinstance(answer, list):
                    text = "".join(f"data: {json.dumps(event)}\n\n" for event in answer) + "data: [DONE]\n\n"
                    return web.Response(text=text, content_type="text/event-stream")
                status, body = answer if isinstance(answer, tuple) else (200, answer)
                return web.json_response(body, status=status)

            url = await stack.enter_async_context(listen(dict.fromkeys(("/chat/completions", "/responses"), respond)))
            prices = {RESPONSES: Price("3", "15", cache_read="0.30")}
            return requests, Runtime(clients={"openai": url}, prices=prices, limits=Limits(backoff_s=0))

        yield start


def look():
    return "Paris"


def chat(finish="stop", usage=USAGE, **message):
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}


def chunks(*deltas):
    ending = [{"choices": [{"delta": {}, "finish_reason": "stop"}]}, {"choices": [], "usage": USAGE}]
    return [{"choices": [{"delta": delta}]} for delta in deltas] + ending


def piece(name=None, arguments=None, **fields):
    return {"tool_calls": [fields | {"function": {"name": name, "arguments": arguments}}]}


async def one_call(runtime, model=CHAT, **options):
    async with runtime.envelope("1") as run:
        reply = await run.call(model, "Go.", **options)
    assert [call.basis for call in run.calls] == ["measured"]
    return reply


async def streamed(runtime, model=CHAT, **options):
    async with runtime.envelope("1") as run, run.stream(model, "Go.", **options) as stream:
        return "".join([text async for text in stream]), await stream.reply()


THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}


@pytest.mark.parametrize(
    "answer",
    [
        chat(content=[{"type": "text", "text": "Par"}, {"type": "text", "text": "is."}]),
        chat(content=[THOUGHT, {"type": "reference", "reference_ids": [1]}, {"type": "text", "text": "Paris."}]),
        chat(content={"type": "text", "text": "Paris."}),
        chat(content="<think>\nLyon?\n</think>\n\nParis."),
        chat("", content="Paris.", refusal="", tool_calls=None, function_call={"name": "", "arguments": ""}),
        {"choices": [{"text": "Paris.", "finish_reason": "stop"}], "usage": USAGE},
        chunks({"content": [THOUGHT]}, {"content": [{"type": "text", "text": "Par"}]}, {"content": "is."}),
    ],
)
async def test_text_is_read_at_the_first_try(answering, answer):
    _, runtime = await answering(answer)
    reply = await one_call(runtime)
    assert (reply.text, reply.finish, reply.tool_calls, reply.cost) == ("Paris.", "complete", (), COST)


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("said", "answer"), [("\n<think>a < b</think>\n\nParis <3", "Paris <3"), (" <thing>Paris", " <thing>Paris")]
)
async def test_a_streams_reader_gets_the_answer_without_the_thinking(answering, size, said, answer):
    _, runtime = await answering(chunks(*({"content": said[at : at + size]} for at in range(0, len(said), size))))
    text, reply = await streamed(runtime)
    assert text == reply.text == answer


@pytest.mark.parametrize(
    ("answer", "calls"),
    [
        (chat(tool_calls=[{"id": "a", "function": {"name": "f"}}]), ["f{}"]),
        (chat(tool_calls=[{"function": {"name": "f", "arguments": {"x": 1}}}]), ['f{"x":1}']),
        (chat(tool_calls=[{"id": 7, "function": {"name": "f", "arguments": '"{\\"x\\":1}"'}}]), ['f{"x":1}']),
        (chat(tool_calls=[{"id": "", "name": "f", "arguments": ""}] * 2), ["f{}", "f{}"]),
        (chat(tool_calls=[{"id": "a", "function": {"name": name}} for name in "fg"]), ["f{}", "g{}"]),
        (chat(function_call={"name": "f", "arguments": "{}"}), ["f{}"]),
        (chunks(piece("f", '{"x":1}', id="a", index=0), piece("f", "{}", id="b", index=0)), ['f{"x":1}', "f{}"]),
        (chunks(piece("f", '{"x":1}', id="", index=0), piece("f", "{}", id="", index=0)), ['f{"x":1}', "f{}"]),
        (chunks(piece("f", '{"x"', id="a"), piece(None, ":1}"), piece("g", "{}", id="b")), ['f{"x":1}', "g{}"]),
        (chunks(piece("f", '{"x"', id="a", index=0), piece("f", ":1}", id="a", index=0)), ['f{"x":1}']),
        (chunks(piece("f", '{"x"', id="a", index=0), piece("", ":1}", id="b", index=0)), ['f{"x":1}']),
        (chunks(piece("f", "{}", id="a", index=0), piece("f", "{}", id="a", index=1)), ["f{}", "f{}"]),
        (chunks(piece("fi", id="a", index=0), piece("nd", index=0), piece(None, "{}", index=0)), ["find{}"]),
        (chunks(piece("f", "{}", id="a", index=0), piece(None, '{"x":1}', index=0)), ['f{"x":1}']),
        (chunks(*(piece("f", text, id="a", index=0) for text in ('{"x"', ":1}", '{"x":1}'))), ['f{"x":1}']),
        (chunks(*(piece("f", text, id="a", index=0) for text in ("{", '{"x"', '{"x":1}'))), ['f{"x":1}']),
        (chunks({"tool_calls": [{"id": "a", "index": 0}]}, piece("f", {"x": 1}, index=0)), ['f{"x":1}']),
    ],
)
async def test_tool_calls_are_read_with_distinct_ids(answering, answer, calls):
    _, runtime = await answering(answer)
    reply = await one_call(runtime)
    assert [call.name + call.arguments for call in reply.tool_calls] == calls
    assert len({call.id for call in reply.tool_calls} - {""}) == len(calls)


@pytest.mark.parametrize(
    ("answer", "cached"),
    [
        *((chat(content="Hi", usage=USAGE | {name: 50}), 50) for name in ("prompt_cache_hit_tokens", "cached_tokens")),
        (chat(content="Hi", usage=USAGE | {"num_cached_tokens": 50, "prompt_tokens_details": None}), 50),
        (chat(content="Hi", usage={"input_tokens": 100, "output_tokens": 20}), 0),
        (chat("length", usage={"prompt_tokens": 100, "total_tokens": 120}), 0),
        ([{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}], "x_groq": {"usage": USAGE}}], 0),
        ([{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop", "usage": USAGE}]}], 0),
    ],
)
async def test_usage_is_found_wherever_it_is(answering, answer, cached):
    _, runtime = await answering(answer)
    assert (await one_call(runtime)).cost == COST - cached * Decimal("0.0000027")


@pytest.mark.parametrize(
    ("answer", "reason", "said"),
    [
        ((400, {"error": {"message": "Your credit balance is too low."}}), "provider_out_of_credit", "too low"),
        ((402, {"error": {"message": "Top up."}}), "provider_out_of_credit", "Top up"),
        ((400, [{"error": {"code": 400, "message": "Bad key."}}]), "provider_rejected", "400: Bad key."),
        ((400, {"error": "Bad key."}), "provider_rejected", "400: Bad key."),
        ((422, {"detail": [{"msg": "Bad field"}]}), "provider_rejected", "Bad field"),
        ((400, {"error": {"message": "Failed", "metadata": {"raw": "Bad field"}}}), "provider_rejected", "Bad field"),
        ((400, {"message": "Input is too long for requested model."}), "context_window_exceeded", "too long"),
        ({"object": "error", "message": "No such adapter.", "type": "invalid"}, "provider_error", "No such adapter"),
        ({"base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}, "provider_out_of_credit", "bal"),
    ],
)
async def test_an_error_is_reported_in_its_hosts_words(answering, answer, reason, said):
    requests, runtime = await answering(answer)
    with pytest.raises(Stopped, match=said) as stop:
        await one_call(runtime)
    assert (stop.value.reason, len(requests)) == (reason, 1)


async def test_a_tool_call_that_groq_rejects_is_charged_and_asked_for_again(acting_as):
    sim, runtime = await acting_as("groq", [Fault(400, code="tool_use_failed"), Say("Done.")], "groq:llama-4")
    result = await runtime.run(Agent("groq:llama-4"), "Go.", "1")
    assert (result.output, [call.basis for call in result.calls]) == ("Done.", ["assumed", "measured"])
    assert sim.bill <= result.spent


def said(text, phase):
    return {"type": "message", "role": "assistant", "phase": phase, "content": [{"type": "output_text", "text": text}]}


def response(*output):
    usage = {"input_tokens": 100, "output_tokens": 20}
    return {"status": "completed", "incomplete_details": None, "output": output, "usage": usage}


PHASES = said("I will check the evidence.", "commentary"), said("Paris.", "final_answer")


async def test_commentary_is_no_part_of_the_answer_and_both_go_back_with_their_phase(answering):
    requests, runtime = await answering(response(*PHASES))
    first = await runtime.run(Agent(RESPONSES), "Which city?", "1")
    await runtime.run(Agent(RESPONSES), "Why?", "1", history=first.agents[0].messages)

    assert first.output == "Paris."
    replayed = [(item["content"][0]["text"], item["phase"]) for item in requests[1]["input"][1:3]]
    assert replayed == [("I will check the evidence.", "commentary"), ("Paris.", "final_answer")]


async def test_commentary_is_not_streamed_as_the_answer(answering):
    events = []
    for item in PHASES:
        events.append({"type": "response.output_item.added", "item": item})
        events.append({"type": "response.output_text.delta", "delta": item["content"][0]["text"]})
    _, runtime = await answering([*events, {"type": "response.completed", "response": response(*PHASES)}])
    text, reply = await streamed(runtime, RESPONSES)
    assert text == reply.text == "Paris."


async def test_a_reply_that_is_only_commentary_is_continued(answering):
    _, runtime = await answering(*map(response, PHASES))
    result = await runtime.run(Agent(RESPONSES), "Which city?", "1")
    assert (result.output, result.spent) == ("Paris.", 2 * COST)


async def test_reasoning_in_plain_text_goes_back_on_responses(answering):
    reasoning = {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    call = {"type": "function_call", "call_id": "a", "name": "look"}
    requests, runtime = await answering(response(reasoning, call), response(PHASES[1]))
    await runtime.run(Agent(RESPONSES, tools=[look]), "Which city?", "1")
    assert requests[1]["input"][1:3] == [reasoning, call | {"arguments": "{}"}]


@pytest.mark.parametrize(
    ("error", "options", "then"),
    [
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 4096]", {}, {"max_tokens": 4096}),
        ("`temperature` is deprecated for this model.", {"temperature": 0}, {"temperature": None}),
        ("reasoning_effort: 'xhigh' is not one of low, high", {"effort": "xhigh"}, {"reasoning_effort": "high"}),
        ("Unknown argument: reasoning_effort", {"effort": "low"}, {"reasoning_effort": None}),
        ("Argument not supported on this model: stop", {"stop": ["x"]}, {"stop": None}),
        ("Function tools with reasoning_effort are not supported", {"tools": [look]}, {"reasoning_effort": "none"}),
        ("You must be verified to stream this model.", {"max_tokens": 50_000}, {"stream": None}),
    ],
)
async def test_what_an_unknown_server_rejects_is_learned_once(answering, error, options, then):
    requests, runtime = await answering((400, {"error": {"message": error}}), chat(content="Hi."))
    results = [await runtime.run(Agent(CHAT, **options), "Go.", "5") for _ in range(2)]

    assert [(result.output, result.spent) for result in results] == [("Hi.", COST)] * 2
    assert [{name: request.get(name) for name in then} == then for request in requests] == [False, True, True]


async def test_nothing_is_learned_from_a_mistake_in_extra_body(answering):
    requests, runtime = await answering((400, {"error": {"message": "temperature is above 2"}}), chat(content="Hi."))
    wrong = await runtime.run(Agent(CHAT, extra_body={"temperature": 9}), "Go.", "1")
    await runtime.run(Agent(CHAT, temperature=0), "Go.", "1")
    assert wrong.agents[0].stop_reason == "provider_rejected"
    assert [request["temperature"] for request in requests] == [9, 0]


async def test_a_whole_reply_to_a_request_for_a_stream_is_read_and_bought_once(canned, prices):
    choice = {"message": {"role": "assistant", "content": "Paris."}, "finish_reason": "stop"}
    clients = await canned({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}})
    async with Runtime(clients=clients, prices=prices).envelope("1") as run:
        async with run.stream("openai-chat:simulated", "Go.") as stream:
            assert [text async for text in stream] == ["Paris."]
        asked = {"model": "simulated", "messages": [{"role": "user", "content": "Go."}], "stream": True}
        chunks = await run.client("openai").chat.completions.create(**asked)
        assert [chunk.choices[0].delta.content async for chunk in chunks] == ["Paris."]
    assert [call.basis for call in run.calls] == ["measured"] * 2


async def test_tool_calls_in_a_later_choice_are_read(canned, prices):
    messages = [{"content": "Let me look."}, {"tool_calls": [{"id": "a", "function": {"name": "look"}}]}]
    choices = [{"message": each, "finish_reason": "tool_calls"} for each in messages]
    clients = await canned({"choices": choices, "usage": {"prompt_tokens": 10, "completion_tokens": 9}})
    async with Runtime(clients=clients, prices=prices).envelope("1") as run:
        reply = await run.call("openai-chat:simulated", "Go.")
    assert (reply.text, [call.name for call in reply.tool_calls]) == ("Let me look.", ["look"])


async def test_a_last_usage_of_zeros_leaves_the_real_one(rewriting):
    zeros = b',"usage":{"prompt_tokens":0,"completion_tokens":0}'
    with_choice = (rb'"choices":\[\](?=,"usage")', b'"choices":[{"index":0,"delta":{}}]')
    sim, runtime = await rewriting(
        "Paris.", with_choice, (rb"data: \[DONE", b'data: {"choices":[]%b}\n\ndata: [DONE' % zeros)
    )
    result = await runtime.run(Agent("openai-chat:simulated", max_tokens=22_000), "Go.", "1")
    assert result.spent == sim.bill


async def test_thinking_with_only_a_closing_tag_and_counts_with_a_decimal_point_are_read(canned, prices):
    choice = {"message": {"content": "Is it Lyon?\n</think>\n\nParis."}, "finish_reason": "stop"}
    clients = await canned({"choices": [choice], "usage": {"prompt_tokens": 10.0, "completion_tokens": 9.0}})
    async with Runtime(clients=clients, prices=prices).envelope("1") as run:
        reply = await run.call("openai-chat:simulated", "Go.")
    assert (reply.text, reply.usage[:2], run.calls[0].basis) == ("Paris.", (10, 9), "measured")
