import asyncio

from earmark.agents import Approve, Attachment, Planner, Synthesizer, Wait, Worker, tool
from earmark.guards import Refusal, ReplyGuard, ToolGuard
from earmark.orchestrator import Workflow
from earmark.orchestrator.testing import use

CHART = Attachment.from_bytes(b"chart" * 9_000, "image/png")


async def test_a_worker_keeps_its_features_across_a_wait_in_a_nested_workflow(spread, claude):
    done = []

    def look() -> Attachment:
        done.append("look")
        return CHART

    def wipe() -> None:
        done.append("wipe")

    @tool(approval=True, sequential=True)
    def send() -> None:
        done.append("send")

    class Careful(Worker):
        guards = (ToolGuard(lambda call: Refusal("no_wiping") if call.tool == "wipe" else None),)

        async def system_prompt(self, context):
            return "Be careful."

        async def choose_tools(self, tools, context):
            return [each for each in tools if each.name != "look" or not context.step]

    def script(prompt):
        if prompt.schema:
            return {"tasks": ["One", "SECRET"] if "Outer" in prompt.task else ["One"]}
        if prompt.instructions == "Be careful." and prompt.step < 4:
            return use(["look", "look", "wipe", "send"][prompt.step])
        if prompt.task.endswith("SECRET"):
            return "LEAK"
        return use("inner", task="Inner") if "inner" in prompt.tools and not prompt.step else prompt.lines[-1].text

    no_leaks = ReplyGuard(lambda reply: Refusal("leak") if "LEAK" in reply.text else None)
    inner = Workflow(Planner(claude), Careful(claude, tools=[look, wipe, send]), Synthesizer(claude), name="inner")
    outer = Workflow(Planner(claude), Worker(claude, tools=[inner.as_tool()], guards=[no_leaks]), Synthesizer(claude))
    simulator, _, cluster = await spread(script, outer, approver=lambda _: Wait())
    handle = await cluster.submit("Outer", "12")
    async with asyncio.timeout(60):
        while not (needs := await handle.waiting()):
            await asyncio.sleep(0.05)
        await handle.decide(needs[0].id, Approve())
        result = await handle.result()
    agents = {agent.path: agent for agent in result.agents}
    assert done == ["look", "send"] and agents["worker-1/inner"].completed and result.spent == simulator.bill
    assert agents["worker-1/inner/worker-1"].messages[2].attachments == (CHART,)
    assert agents["worker-2"].stop_reason == "leak" and "LEAK" not in result.text + result.findings
