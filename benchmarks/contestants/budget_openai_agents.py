"""openai-agents has no limit on cost or tokens. Its run hooks see each call and its usage."""

from agents import Agent, MaxTurnsExceeded, ModelSettings, OpenAIChatCompletionsModel, RunHooks, Runner, function_tool
from openai import AsyncOpenAI
from team import MODEL, REPLY_TOKENS

DOLLAR_LIMIT = "none built in; RunHooks price each reply in on_llm_end and raise in on_llm_start"
CALL_LIMIT = "max_turns"

model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI())


class OutOfMoney(Exception):
    pass


class Budget(RunHooks):
    def __init__(self, purse):
        self.purse = purse

    async def on_llm_start(self, context, agent, system_prompt, input_items):
        if self.purse.empty:
            raise OutOfMoney

    async def on_llm_end(self, context, agent, response):
        self.purse.charge(response.usage.input_tokens, response.usage.output_tokens)


async def ask(instructions, task, tools=(), *, purse=None, calls=None):
    agent = Agent(
        name="agent",
        model=model,
        model_settings=ModelSettings(max_tokens=REPLY_TOKENS),
        instructions=instructions,
        tools=[function_tool(tool) for tool in tools],
    )
    try:
        return (await Runner.run(agent, task, hooks=Budget(purse) if purse else None, max_turns=calls)).final_output
    except (OutOfMoney, MaxTurnsExceeded):
        return None
