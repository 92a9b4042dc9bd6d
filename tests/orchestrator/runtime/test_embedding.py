import pytest

from earmark.orchestrator import RunNotPermitted, SetupError
from earmark.orchestrator.testing._simulator.billing import Rates

MODEL = "openai:text-embedding-3-small"
LISTED = {"rates": Rates("0.02", "0")}


async def test_branch_and_scoped_client_get_the_same_vectors_and_are_charged_as_billed(serve):
    sim, runtime = await serve(sim=LISTED, limits={"max_steps": 1})
    async with runtime.envelope("0.01") as run:
        texts = await run.embed(MODEL, ("one", "two"), dimensions=3)
        tokens = await run.embed(MODEL, [1, 2, 3])
        base64 = await run.client("openai").embeddings.create(model=MODEL[7:], input=["one", "two"], dimensions=3)

    assert texts.vectors == [each.embedding for each in base64.data] and len(texts.vectors[1]) == 3
    assert (len(tokens.vectors), tokens.usage.input_tokens, tokens.cost) == (1, 3, sim.exchanges[1].cost)
    assert [(call.kind, call.basis) for call in run.calls] == [("embedding", "measured")] * 3
    assert run.spent == sim.bill > 0


async def test_resumed_run_does_not_buy_its_embeddings_again(serve, tmp_path):
    sim, runtime = await serve(sim=LISTED, store=tmp_path / "store.db")
    results = []
    for _ in range(2):
        async with runtime.envelope("1", run_id="run_1") as run:
            scoped = await run.client("openai").embeddings.create(model=MODEL[7:], input="three")
            results.append((await run.embed(MODEL, "one"), await run.embed(MODEL, "two"), scoped))

    assert results[0] == results[1] and results[0][0].vectors != results[0][1].vectors
    assert len(sim.exchanges) == 3 and run.spent == sim.bill


async def test_what_cant_be_embedded_or_paid_for_is_not_sent(serve, claude):
    sim, runtime = await serve(sim=LISTED)
    async with runtime.envelope("0.0001") as run:
        with pytest.raises(RunNotPermitted, match="needs up to"):
            await run.embed(MODEL, "word " * 10_000)
        with pytest.raises(SetupError, match="anthropic has no embeddings"):
            await run.embed(claude, "Hello")
        with pytest.raises(SetupError, match="input must be a text"):
            await run.embed(MODEL, [])
    assert not sim.exchanges
