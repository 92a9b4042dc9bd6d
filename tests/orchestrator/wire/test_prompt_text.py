"""The prompt that guards read is extended in place, which must never show."""

from earmark.agents import Agent
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import ScriptedModel, use


async def test_a_prompt_that_a_guard_keeps_does_not_change_as_the_conversation_grows():
    kept, copies = [], []

    def keep_some(call):
        if call.step % 2:
            kept.append(call.prompt)
            copies.append(call.prompt.encode())

    def read(page: int) -> str:
        return f"Page {page} " + "é" * page

    model = ScriptedModel(lambda prompt: use("read", page=prompt.step) if prompt.step < 7 else "Done.")
    await Runtime(guards=[keep_some]).run(Agent(model, tools=[read]), "Go.", "5")
    assert [prompt.encode() for prompt in kept] == copies
    assert [prompt.count("Page ") for prompt in kept] == [1, 3, 5, 7]
