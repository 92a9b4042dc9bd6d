import asyncio
import logging
from dataclasses import asdict
from decimal import Decimal

import orjson


async def test_each_request_leaves_one_record_with_no_prompt_reply_or_key(start, flat):
    records = []
    front = await start("A private reply.", model=flat, caps={"run_cap": "0.03"}, log=records.append)

    await front.call(front.body("A private prompt.", stream=True), run="r", feature="chat")
    await front.call(front.body("A private prompt."), run="r")
    await front.get("/v1/private")
    front.key = "earmark_private"
    await front.call()

    assert [(each.status, each.reason, each.tenant, each.cost) for each in records] == [
        (200, None, "acme", front.sim.bill),
        (429, "workflow_budget_exceeded", "acme", None),
        (404, "unpriced_endpoint", "acme", None),
        (401, "invalid_key", None, None),
    ]
    first, exchange = records[0], front.sim.exchanges[0]
    assert (first.path, first.model, first.run, first.feature) == (front.path, flat, "r", "chat")
    assert (first.input_tokens, first.output_tokens) == (exchange.input_tokens, exchange.output_tokens)
    assert "private" not in str([asdict(each) for each in records])


async def test_log_that_fails_does_not_lose_the_paid_reply(start):
    assert await (await start(log=lambda request: 1 / 0)).statuses(1) == [200]


async def test_record_goes_to_the_applications_logging_by_default(start, caplog):
    caplog.set_level(logging.INFO, "earmark")

    await (await start()).call()

    [line] = [each for each in caplog.messages if "gateway_request" in each]
    assert "tenant='acme'" in line and "cost='0.03'" in line


async def test_command_writes_a_line_of_json_for_each_request(spawn, tmp_path):
    [front] = await spawn("Hello.", str(tmp_path / "g.db"))

    await front.call()

    line = orjson.loads(await asyncio.wait_for(front.process.stdout.readline(), 20))
    assert (line["status"], line["tenant"], Decimal(line["cost"])) == (200, "acme", front.sim.bill)
