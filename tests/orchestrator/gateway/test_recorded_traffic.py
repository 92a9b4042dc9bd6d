"""Recordings of real clients and real providers, from the folder that EARMARK_TEST_RECORDED_DATA names."""

import gzip
import json
import os
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

from earmark.orchestrator.testing import Say, Simulator

PATHS = {"anthropic": "/v1/messages", "openai": "/v1/responses", "openai-chat": "/v1/chat/completions"}
HOSTED = "web_search tool_search file_search code_execution code_interpreter container advisor image_generation mcp"
HOSTED += " compaction conversation moderation reasoning.mode"


def recorded(name):
    with gzip.open(Path(os.environ["EARMARK_TEST_RECORDED_DATA"], name), "rt") as lines:
        return [json.loads(line) for line in lines]


def thinks_and_calls_when_asked(prompt):
    return Say("Noted.", tool_calls=[("tool", {})] * (prompt.task == "Call."), thinking_tokens=100)


async def with_earlier_replies(front, body):
    """The body, with the ids and the sealed reasoning of replies that have just passed through."""

    async def earlier(prompt):
        return (await front.call({"model": body["model"], "input": prompt}, path=PATHS["openai"])).json

    items = [item for item in body.get("input", ()) if isinstance(item, dict)]
    if body.get("previous_response_id"):
        reply = await earlier("Call.")
        body["previous_response_id"], items[0]["call_id"] = reply["id"], reply["output"][-1]["call_id"]
    for item in items:
        if item.get("type") in ("reasoning", "item_reference"):
            reasoning, message = (await earlier("Think."))["output"]
            source = message if item["id"].startswith("msg") else reasoning
            item |= {name: source[name] for name in ("id", "encrypted_content") if item.get(name)}
    return body


async def test_every_request_of_a_real_client_is_served_under_two_dollars(start, stack, config):
    simulator = await stack.enter_async_context(Simulator(thinks_and_calls_when_asked, counting=False))
    gateway = await start(upstream=simulator.url, config=config("ceilings.web_search = 0.50"))
    requests, unserved = recorded("client-requests.jsonl.gz"), []

    for number, request in enumerate(requests):
        await gateway.store.set_tenant(f"client {number}", budget="2")
        front = await gateway.but(f"client {number}")
        body = await with_earlier_replies(front, request["body"]) if request["body"] else None
        headers = request["headers"].items()
        answer = await front.call(body, method=request["method"], path=request["path"], headers=headers)
        if answer.status != (426 if "Upgrade" in request["headers"] else 200):  # which sends a client to HTTP
            unserved.append((number, request["client"], answer.status, answer.message))

    assert requests and not unserved


@pytest.mark.parametrize("ids", ["", 'provider_ids.acme = "*"'], ids=["only ceilings", "and uploaded files"])
async def test_with_ceilings_nine_in_ten_real_calls_are_admitted_and_none_passes_its_hold(start, mock, config, ids):
    async def provider(request):
        if request.path != PATHS[exchange["api"]]:
            return web.Response(status=404)  # there is no recording of a count
        if exchange.get("sse"):
            return web.Response(text=exchange["sse"] + "\n\n", content_type="text/event-stream")
        return exchange["response"]

    ceilings = config(f"{ids}\n[ceilings]\n" + "".join(f'"{name}" = 1\n' for name in HOSTED.split()))
    records = []
    front = await start(upstream=await mock(provider), caps={"budget": "10000"}, config=ceilings, log=records.append)

    for exchange in recorded("provider-exchanges.jsonl.gz"):
        if exchange["status"] == 200:
            await front.call(exchange["request"], path=PATHS[exchange["api"]])

    admitted = [each for each in records if each.hold is not None]
    breaches = [each for each in admitted if each.cost > each.hold]
    refusals = Counter(each.reason for each in records if each.hold is None)
    print(f"{len(admitted)} of {len(records)} admitted, {len(breaches)} above their holds; refused: {dict(refusals)}")
    assert len(admitted) >= 0.9 * len(records), refusals
    assert await front.metric("breaches_total") == len(breaches) == 0
