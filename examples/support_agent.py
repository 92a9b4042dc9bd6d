"""A conversation that continues across runs, each with its own budget. Refunds need approval."""

import sys

from scripts import simulated, support

from earmark.agents import Agent, Approval, Approve, Context, Deny, dump_messages, load_messages, tool
from earmark.orchestrator import Runtime


def look_up(order: str, context: Context[dict[str, str]]) -> str:
    """Find the state of an order."""
    return f"{order} is {context.deps[order]}."


@tool(approval=lambda arguments: arguments["usd"] > 20)
def refund(order: str, usd: int, context: Context[dict[str, str]]) -> str:
    """Refund an order."""
    context.deps[order] = f"refunded (${usd})"
    return look_up(order, context)


def ask(approval: Approval) -> Approve | Deny:
    if not sys.stdin.isatty():
        print(f"  [{approval.tool} {approval.arguments}: nobody at the terminal, so lowered to $20]")
        return Approve({"usd": 20})
    answer = input(f"  Allow {approval.tool} {approval.arguments}? [y/N] ")
    return Approve() if answer.lower() == "y" else Deny("The refund needs a photo of the damage.")


agent = Agent(simulated(support), instructions="Help customers with their orders.", tools=[look_up, refund])
runtime = Runtime(approver=ask)
orders = {"A17": "delivered"}
saved = dump_messages([])  # a string, to keep in your own database between requests

for message in ("Where is order A17?", "It came broken. I want a refund."):
    print(f"Customer: {message}")
    result = runtime.run_sync(agent, message, "0.25", deps=orders, history=load_messages(saved), tenant="acct_1")
    saved = dump_messages(result.messages)
    print(f"Agent: {result.output or 'Let me get a colleague.'} (${result.spent:.4f})")
