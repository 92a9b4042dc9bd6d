import gzip
import io

import pytest

from earmark.guards import Limits, Refusal

GOOD = b'"model":"flat","max_tokens":9,"messages":[{"role":"user","content":"Hi"}]'


async def assert_refused(front, answer, status, reason, cause):
    assert (answer.status, answer.reason, answer.headers["x-earmark-reason"]) == (status, reason, reason)
    assert cause in answer.message
    assert answer.headers["x-should-retry"] == "false"
    assert not (front.sim.exchanges or front.sim.counts or await front.charges())


async def test_body_that_is_not_usable_json_is_refused(start):
    front = await start()

    for body, cause in [
        (b"", "not usable JSON"),
        (b"{%b" % GOOD, "not usable JSON"),
        (b"{%b} {}" % GOOD, "trailing characters"),
        (b'{%b,"system":"\xff"}' % GOOD, "not usable JSON"),
        (b'{%b,"system":"\\ud800"}' % GOOD, "not usable JSON"),
        (b'{%b,"temperature":NaN}' % GOOD, "not usable JSON"),
        (b'{%b,"max_tokens":99999}' % GOOD, 'duplicate key "max_tokens"'),
        (b'{%b,"max_\\u0074okens":99999}' % GOOD, 'duplicate key "max_tokens"'),
        (b'{%b,"metadata":{"a":1,"a":2}}' % GOOD, 'duplicate key "a"'),
        (b'{%b,"metadata":{"a":%b}}' % (GOOD, b"[" * 5000 + b"]" * 5000), "nested more than 200 deep"),
        (b"[]", "JSON object"),
        (b"null", "JSON object"),
    ]:
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            await assert_refused(front, await front.call(body, path=path), 400, "malformed_request", cause)


async def test_wrong_type_is_refused_by_name(start, flat):
    front = await start(model=flat)
    items, limit, hello = front.items_key, front.limit_key, {"role": "user", "content": "Hi"}

    for name, values in {
        "model": [None, 5, "", " flat", "x" * 201],
        limit: ["100", 1.5, True, -1, 2**31, [1]],
        "stream": ["true", 1, 0],
        "temperature": ["hot"],
        "tools": ["all", {}, [5]],
        items: [5, {}, False] + ([] if front.api == "openai" else ["Hi", None, []]),
    }.items():
        for value in values:
            await assert_refused(front, await front.call(front.body() | {name: value}), 400, "malformed_request", name)
    for item in ("Hi", hello | {"content": 5}, hello | {"content": [{"text": "Hi"}]}):
        answer = await front.call(front.body() | {items: [hello, item]})
        await assert_refused(front, answer, 400, "malformed_request", f"{items}[1]")


@pytest.mark.parametrize(
    ("model", "fields", "cause"),
    [
        ("openai-chat:flat", {"n": 0}, "n has"),
        ("anthropic:flat", {"thinking": {"type": "enabled", "budget_tokens": 1e30}}, "thinking.budget_tokens"),
        ("anthropic:flat", {"thinking": {"type": "enabled", "budget_tokens": "many"}}, "thinking"),
    ],
)
async def test_figure_that_sets_the_hold_must_be_a_count(start, model, fields, cause):
    front = await start(model=model)

    await assert_refused(front, await front.call(front.body(limit=None, **fields)), 400, "malformed_request", cause)


async def test_hold_too_large_for_any_store_is_refused_under_the_largest_budget(start):
    front = await start(model="openai-chat:flat", caps={"budget": "1000000"})

    answer = await front.call(front.body(n=10**15))

    assert (answer.status, answer.reason) == (429, "call_budget_exceeded")
    assert not front.sim.exchanges


async def test_unbounded_feature_is_refused_by_name(start):
    front = await start()

    for api, fields, cause in [
        ("anthropic", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ("anthropic", {"mcp_servers": [{}]}, "mcp_servers"),
        ("anthropic", {"MAX_TOKENS": 99_999}, "MAX_TOKENS"),
        ("openai", {"background": True}, "background"),
        ("openai", {"reasoning": {"effort": "ultra"}}, "ultra"),
        ("openai", {"input": [{"type": "additional_tools", "tools": [{"type": "file_search"}]}]}, "file_search"),
        ("openai-chat", {"web_search_options": {}}, "web_search_options"),
        ("openai-chat", {"n_predict": 99_999}, "n_predict"),
    ]:
        front.model = f"{api}:flat"
        await assert_refused(front, await front.call(front.body(**fields)), 400, "unbounded_cost", cause)


async def test_misspelt_model_or_unknown_tier_is_never_priced_at_zero(start):
    front = await start()

    for fields, cause in [({"model": "claude-sonet-4-6"}, "closest is claude-"), ({"service_tier": "gold"}, "gold")]:
        await assert_refused(front, await front.call(front.body(**fields)), 400, "unknown_model_pricing", cause)


async def test_odd_identity_header_is_refused_by_name(start):
    front = await start()
    odd = {name: ["", "x" * 201, "a%0Ab", "%00", "%ff"] for name in ("Run", "Feature", "Agent")}
    odd |= {"Run-Cap": ["", "-1", "NaN", "1e3", "1,5", "9" * 30], "Input-Bound": ["0", "1.5"], "Min-Output": ["-1"]}

    for name, values in odd.items():
        header, run = f"X-Earmark-{name}", [] if name == "Run" else [("X-Earmark-Run", "r")]
        for headers in [*([(header, value)] for value in values), [(header, "1"), (header, "2")]]:
            await assert_refused(front, await front.call(headers=run + headers), 400, "malformed_header", header)
    await assert_refused(front, await front.call(run_cap="1"), 400, "malformed_header", "needs X-Earmark-Run")
    beta = await front.call(headers=[("anthropic-beta", "é")])
    await assert_refused(front, beta, 400, "malformed_header", "anthropic-beta")


async def test_other_paths_and_methods_are_refused(start):
    front = await start()

    for method, path in [
        ("POST", "/v1/files"),
        ("POST", "/v1/messages/batches"),
        ("POST", "/v1/models"),
        ("GET", "/v1/messages"),
        ("GET", "/v1/responses/resp_1"),
        ("GET", "/v1/models/..%2Ffiles"),
        ("DELETE", "/v1/models/flat"),
    ]:
        await assert_refused(front, await front.call(method=method, path=path), 404, "unpriced_endpoint", method)


@pytest.mark.parametrize("sent", ["whole", "chunked", "compressed"])
async def test_body_above_the_size_limit_is_refused(start, sent):
    front, body = await start(), b'{%b,"system":"%b"}' % (GOOD, b"x" * 2**25)

    async def chunks():
        yield body

    data = chunks() if sent == "chunked" else io.BytesIO(gzip.compress(body, 1) if sent == "compressed" else body)
    answer = await front.call(data, headers=[("content-encoding", "gzip")] * (sent == "compressed"))

    await assert_refused(front, answer, 413, "request_too_large", "32 MB")


async def test_guards_see_calls_and_counts_and_give_their_own_reason(start):
    def no_drafts(call):
        who = f"{call.tenant} {call.run_id} {call.feature} {call.agent}"
        return Refusal("draft_in_prompt", who) if "DRAFT" in call.prompt else None

    front = await start(guards=[no_drafts], limits=Limits(max_effort="low"))

    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        answer = await front.call(front.body("A DRAFT"), path=path, run="r", feature="f", agent="caf%C3%A9")
        await assert_refused(front, answer, 403, "draft_in_prompt", "acme r f café")
    answer = await front.call(front.body(output_config={"effort": "high"}))
    await assert_refused(front, answer, 403, "effort_not_allowed", "high")
