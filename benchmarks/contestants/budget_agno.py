"""Agno has no limit on cost or tokens, and no hook around a model call. A tool hook runs between two calls."""

from agno.agent import Agent
from agno.exceptions import StopAgentRun
from agno.models.openai import OpenAIChat
from team import MODEL, REPLY_TOKENS

DOLLAR_LIMIT = "none built in; a tool hook prices each reply and raises StopAgentRun"
CALL_LIMIT = "a tool hook counts replies, since tool_call_limit refuses tools but goes on calling the model"

model = OpenAIChat(id=MODEL, max_completion_tokens=REPLY_TOKENS)


async def ask(instructions, task, tools=(), *, purse=None, calls=None):
    async def stop_at_limit(run_context, function_call, arguments):
        result = await function_call(**arguments)
        replies = [message for message in run_context.messages if message.role == "assistant"]
        if purse:
            purse.charge(replies[-1].metrics.input_tokens, replies[-1].metrics.output_tokens)
        if purse.empty if purse else len(replies) >= calls:
            raise StopAgentRun("The limit is reached.")
        return result

    if purse and purse.empty:
        return None
    agent = Agent(model=model, instructions=instructions, tools=tools, tool_hooks=[stop_at_limit], telemetry=False)
    output = await agent.arun(task)
    if not tools:
        purse.charge(output.metrics.input_tokens, output.metrics.output_tokens)
    return output.content
