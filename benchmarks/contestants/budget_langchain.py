"""LangChain has no limit on cost or tokens. Middleware sees each call and its usage."""

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelCallLimitMiddleware, hook_config
from langchain_openai import ChatOpenAI
from team import MODEL, REPLY_TOKENS

DOLLAR_LIMIT = "none built in; middleware prices each reply in after_model and jumps to the end in before_model"
CALL_LIMIT = "ModelCallLimitMiddleware(run_limit)"

model = ChatOpenAI(model=MODEL, max_tokens=REPLY_TOKENS, use_responses_api=False)


class Budget(AgentMiddleware):
    def __init__(self, purse):
        self.purse = purse

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state, runtime):
        return {"jump_to": "end"} if self.purse.empty else None

    async def aafter_model(self, state, runtime):
        usage = state["messages"][-1].usage_metadata
        self.purse.charge(usage["input_tokens"], usage["output_tokens"])


async def ask(instructions, task, tools=(), *, purse=None, calls=None):
    limit = Budget(purse) if purse else ModelCallLimitMiddleware(run_limit=calls)
    agent = create_agent(model, tools=tools, system_prompt=instructions, middleware=[limit])
    state = await agent.ainvoke({"messages": [{"role": "user", "content": task}]})
    return state["messages"][-1].content
