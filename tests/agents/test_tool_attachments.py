from decimal import Decimal

import pytest
from pydantic import BaseModel

from earmark.agents import Agent, Approve, Attachment, Wait, dump_messages, load_messages, tool
from earmark.orchestrator import Price, Runtime
from earmark.orchestrator.testing import Fault, Say, ScriptedModel, use

CHART = Attachment.from_bytes(b"chart" * 20_000, "image/png")
REPORT = Attachment.from_bytes(b"%PDF-1.7", "application/pdf")


class Page(BaseModel):
    title: str
    shot: Attachment


def returning(value):
    async def look() -> object:
        return value

    return look


@pytest.mark.parametrize("file", [CHART, REPORT], ids=["image", "pdf"])
async def test_the_model_is_shown_the_file_and_its_hold_covers_it(serve, model, file):
    prices = {"openai:simulated": Price("3", "15", context_window=25_000)}
    simulator, runtime = await serve([Say(tool_calls=[("look", {})] * 2), use("look"), "Seen."], prices=prices)
    result = await runtime.run(Agent(model, tools=[returning(["Sales:", file])]), "Look.", "1")
    assert result.output == "Seen." and not simulator.rejections and result.spent == simulator.bill
    first, second, _ = result.calls
    assert second.usage.input_tokens > first.usage.input_tokens + 2_000
    assert all(call.usage.input_tokens <= call.input_bound < 30_000 for call in result.calls)
    assert load_messages(dump_messages(result.messages))[2].attachments == (file, file)


async def pages():
    yield CHART


def sync_look() -> Attachment:
    return CHART


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("look", "text"),
    [
        (sync_look, "[attachment 1]"),
        (returning(("Before", CHART, "After")), "Before\n[attachment 1]\nAfter"),
        (returning(Page(title="Home", shot=CHART)), '{"title":"Home","shot":{"media_type":"image/png","base64":"see'),
        (returning({"shots": [CHART, CHART]}), '{"shots":[{"media_type":"image/png","base64":"see attachment 1"}'),
        (returning(pages()), '[{"media_type":"image/png","base64":"see attachment 1"}]'),
    ],
)
async def test_an_attachment_is_found_wherever_it_is_in_the_result(look, text):
    agent = Agent(ScriptedModel([use(look.__name__), "Seen."]), tools=[look])
    [told] = (await Runtime().run(agent, "Look.", "1")).messages[2].results
    assert told.text.startswith(text) and told.attachments == (CHART,)


async def test_too_many_attachments_are_the_tools_error():
    files = [Attachment.from_bytes(bytes([number]), "image/png") for number in range(21)]
    agent = Agent(ScriptedModel([use("look"), "No."]), tools=[returning(files)])
    [told] = (await Runtime().run(agent, "Look.", "1")).messages[2].results
    assert told.failed and "more than 20" in told.text and not told.attachments


@pytest.mark.parametrize(("changes", "reason"), [(True, "completed"), (False, "prompt_loop")])
async def test_the_loop_guards_compare_attachments(changes, reason):
    shots = iter(range(100))

    def look() -> Attachment:
        return Attachment.from_bytes(bytes([next(shots) * changes]), "image/png")

    agent = Agent(ScriptedModel([*[use("look")] * 20, "Seen."]), tools=[look])
    assert (await Runtime().run(agent, "Look.", "50")).agents[0].stop_reason == reason


async def test_files_that_the_money_cant_cover_are_left_out_and_the_agent_answers(serve, model):
    files = [Attachment.from_bytes(bytes([number]), "image/png") for number in range(20)]
    simulator, runtime = await serve(lambda prompt: f"Told: {prompt.text}" if prompt.step else use("look"))
    result = await runtime.run(Agent(model, tools=[returning(files)]), "Look.", "0.07")
    assert "left out to make room" in result.output and simulator.bill == result.spent <= Decimal("0.07")


async def test_an_agent_goes_on_without_a_file_that_the_provider_rejects(serve, model):
    simulator, runtime = await serve([use("look"), Fault(400, message="Could not process image"), "Blind."])
    result = await runtime.run(Agent(model, tools=[returning(CHART)]), "Look.", "1")
    assert result.output == "Blind." and result.spent == simulator.bill
    assert [each.kind for each in result.adaptations] == ["left_out_attachments"]


async def test_an_agent_goes_on_without_a_pdf_that_has_no_bound(serve):
    _, runtime = await serve([use("look"), "Blind."])
    result = await runtime.run(Agent("openai-chat:simulated", tools=[returning(REPORT)]), "Look.", "1")
    assert result.output == "Blind." and [each.kind for each in result.adaptations] == ["left_out_attachments"]


async def test_a_resumed_run_is_shown_the_recorded_file(serve, claude, location):
    looks = []

    def look() -> Attachment:
        looks.append(1)
        return CHART

    @tool(approval=True)
    def send() -> str:
        return "Sent."

    simulator, runtime = await serve([use("look"), use("send"), "Done."], store=location)
    agent = Agent(claude, tools=[look, send])
    await runtime.run(agent, "Look.", "1", run_id="r", approver=lambda _: Wait())
    for _ in range(2):
        result = await runtime.run(agent, "Look.", "1", run_id="r", approver=lambda _: Approve())
        assert result.messages[2].attachments == (CHART,) and result.spent == simulator.bill
    assert looks == [1] and result.calls[-1].usage.input_tokens > 1_500
