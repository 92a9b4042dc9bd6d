import openai
import pytest

from earmark.guards import Refusal

MODEL, PATH = "text-embedding-3-small", "/v1/embeddings"


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
async def test_texts_and_arrays_of_tokens_are_held_and_charged_as_billed(start, encoding):
    front = await start()

    async with openai.AsyncOpenAI(base_url=f"{front.url}/v1", api_key=front.key) as client:
        for given, count in [("Héllo", 1), (["one", "two " * 900], 2), ([7] * 900, 1), ([[1, 2], [100_000] * 900], 2)]:
            reply = await client.embeddings.create(model=MODEL, input=given, dimensions=4, **encoding)

            assert [len(each.embedding) for each in reply.data] == [4] * count
            assert front.sim.exchanges[-1].body["input"] == given

    assert await front.charges() == [(each.cost, "measured", "completed") for each in front.sim.exchanges]
    assert front.sim.bill > 0 and await front.metric("breaches_total") == 0


async def test_embedding_that_the_budget_does_not_cover_is_not_sent(start):
    front = await start(caps={"budget": "0.0001"})

    answers = [await front.call({"model": MODEL, "input": [[1] * size]}, path=PATH) for size in (4000, 4000)]

    assert [each.status for each in answers] == [200, 429] and len(front.sim.exchanges) == 1


async def test_bad_embedding_request_is_refused_with_nothing_sent(start):
    front = await start(guards=[lambda call: Refusal("has_ssn", "No.") if "SSN" in call.prompt else None])

    for fields, reason in [
        *(({"input": given}, "malformed_request") for given in (None, [], 5, [[1.5]], [{"image": "x"}], [True])),
        ({"input": "Hi", "model": "anthropic:claude-sonnet-4-6"}, "malformed_request"),
        ({"input": "Hi", "model": "text-embedding-9"}, "unknown_model_pricing"),
        ({"input": "Hi", "images": ["x"]}, "unbounded_cost"),
        ({"input": ["Hi", "SSN 000"]}, "has_ssn"),
    ]:
        assert (await front.call({"model": MODEL} | fields, path=PATH)).reason == reason, fields
    assert not front.sim.exchanges


async def test_embedding_with_no_usage_is_passed_on_and_charged_its_hold(start, mock):
    async def provider(request):
        return {"data": [{"embedding": [0.5]}]}

    front = await start(upstream=await mock(provider))

    answer = await front.call({"model": MODEL, "input": "Hi"}, path=PATH)

    assert answer.status == 200 and await front.charges() == [(answer.usd("hold"), "assumed", "completed")]
