"""LangChain's `create_agent`. Its own fake models play a fixed list in a thread, so a bare model is fairer to it."""

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from work import INPUT_TOKENS, INSTRUCTIONS, MODEL, OUTPUT_TOKENS, Framework

USAGE = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}


def fake_model(work):
    class Fake(BaseChatModel):
        async def _agenerate(self, messages, stop=None, run_manager=None, **_):
            move = await work.decide(len(messages) // 2 - 1)
            if isinstance(move, str):
                message = AIMessage(move, usage_metadata=USAGE)
            else:
                call = {"name": "read", "args": {"page": move}, "id": f"call_{move}"}
                message = AIMessage("", tool_calls=[call], usage_metadata=USAGE)
            return ChatResult(generations=[ChatGeneration(message=message)])

        def _generate(self, *_, **__):
            raise NotImplementedError

        def bind_tools(self, tools, **_):
            return self

        @property
        def _llm_type(self):
            return "fake"

    return Fake()


def sdk_model():
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=MODEL, use_responses_api=False)


class Contestant(Framework):
    def __init__(self, work):
        model = sdk_model() if work.over_http else fake_model(work)
        self.agent = create_agent(model, tools=[work.read], system_prompt=INSTRUCTIONS)
        self.history = [HumanMessage(text) if role == "user" else AIMessage(text) for role, text in work.history]

    async def run(self, task):
        state = await self.agent.ainvoke({"messages": [*self.history, HumanMessage(task)]})
        return state["messages"][-1].content
