"""pydantic-ai has a cost limit, and can count a request's input before sending it. Runs may share one usage object."""

from collections import defaultdict

from pydantic_ai import Agent, UsageLimitExceeded
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.usage import RunUsage, UsageLimits
from team import MODEL, OUTPUT_USD, REPLY_TOKENS

DOLLAR_LIMIT = "UsageLimits(cost_limit, count_tokens_before_request=True), less the price of one reply"
CALL_LIMIT = "UsageLimits(request_limit)"
REPLY_USD = REPLY_TOKENS * OUTPUT_USD / 1_000_000

model = AnthropicModel(MODEL, settings={"max_tokens": REPLY_TOKENS})
usages = defaultdict(RunUsage)


async def ask(instructions, task, tools=(), *, purse=None, calls=None):
    if purse:
        # The check before a request prices only its input.
        limits = UsageLimits(cost_limit=purse.limit - REPLY_USD, count_tokens_before_request=True, request_limit=None)
    else:
        limits = UsageLimits(request_limit=calls)
    usage = usages[purse] if purse else RunUsage()
    agent = Agent(model, instructions=instructions, tools=tools)
    try:
        return (await agent.run(task, usage=usage, usage_limits=limits)).output
    except UsageLimitExceeded:
        return None
    finally:
        if purse:
            purse.spent = usage.cost or 0
