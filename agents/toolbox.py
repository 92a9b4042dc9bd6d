"""Running the tool calls of one reply."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

from earmark.agents.approval import Approval, Approve, Deny
from earmark.agents.branch import Branch, Conversation
from earmark.agents.callbacks import off_loop
from earmark.agents.context import Context
from earmark.agents.errors import SetupError
from earmark.agents.events import ToolFinished, ToolStarted
from earmark.agents.messages import ToolCall, ToolResult, ToolResults
from earmark.agents.text import as_text, clip, explain
from earmark.agents.tools import Tool, as_tool
from earmark.guards import Action

_MAX_ERROR_CHARS = 4_000


class _Failed(Exception):
    """The tool did not give a result, for a reason that is already worded for the model."""


class Toolbox:
    def __init__(self, tools: Iterable[Tool | Callable[..., Any]]) -> None:
        self.tools: dict[str, Tool] = {}
        for each in tools:
            tool = each if isinstance(each, Tool) else as_tool(each)
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise SetupError(f"Two tools are named {tool.name}; rename one with tool(name=...).")

    async def answer(self, calls: Sequence[ToolCall], branch: Branch, conversation: Conversation) -> None:
        """Run the calls at once and add their results. Each gets one, even if the agent is cancelled midway."""
        results = not_run(calls, "The agent was stopped before this call finished.")
        actions: list[Action] = []
        try:
            if len(calls) == 1:
                await self._answer(calls[0], results[0], actions, branch, Context(branch))
            else:
                funds: Decimal | None = branch.available
                async with asyncio.TaskGroup() as group:
                    for call, result in zip(calls, results, strict=True):
                        context: Context[Any] = Context(branch, len(calls), funds)
                        group.create_task(self._answer(call, result, actions, branch, context))
        finally:
            conversation.add(ToolResults(results))
        branch.history.record(actions)

    async def _answer(
        self, call: ToolCall, result: ToolResult, actions: list[Action], branch: Branch, context: Context[Any]
    ) -> None:
        tool = self.tools.get(call.name)
        if branch.watched:
            branch.emit(ToolStarted, call_id=call.id, tool=tool.name if tool else "unknown", arguments=call.arguments)
        try:
            if tool is None:
                raise _Failed(f"There is no tool named {call.name!r}. The tools are: {', '.join(self.tools)}.")
            result.text = clip(await _call(tool, call, branch, context), tool.max_chars)
            result.failed = False
        except Exception as error:
            problem = str(error) if isinstance(error, _Failed) else f"{type(error).__name__}: {error}"
            result.text = clip(problem, _MAX_ERROR_CHARS)
        finally:
            if branch.watched:
                name = tool.name if tool else "unknown"
                branch.emit(ToolFinished, call_id=call.id, tool=name, failed=result.failed, result=result.text)
        if result.failed or not (tool and tool.polling):
            actions.append(Action(call.name, call.arguments, result.text, result.failed, context.reported))


def not_run(calls: Sequence[ToolCall], why: str) -> tuple[ToolResult, ...]:
    return tuple([ToolResult(call.id, why, True) for call in calls])


async def _call(tool: Tool, call: ToolCall, branch: Branch, context: Context[Any]) -> str:
    arguments, note = _parse(tool, call.arguments), ""
    if tool.approval and (tool.approval is True or tool.approval(arguments)):
        arguments, note = await _approved(tool, arguments, branch)
    if tool.usd is None:
        return note + as_text(await _timed(tool, arguments, context))
    return note + as_text(await branch.pay(tool.name, tool.usd, lambda: _timed(tool, arguments, context)))


def _parse(tool: Tool, arguments: str) -> dict[str, Any]:
    try:
        return tool.parse(arguments or "{}")
    except ValueError as error:
        raise _Failed(f"Invalid arguments for {tool.name}: {explain(error)}") from None


async def _approved(tool: Tool, arguments: dict[str, Any], branch: Branch) -> tuple[dict[str, Any], str]:
    """The arguments that a person agreed to, and a note for the model if they are not the ones that it gave."""
    decision: Approve | Deny = Deny("Nobody is there to approve it.")
    if branch.approver:
        decision = await off_loop(branch.approver, Approval(branch.run_id, branch.path, tool.name, dict(arguments)))
    if not isinstance(decision, Approve):
        raise _Failed(f"The call was denied. {decision.reason if isinstance(decision, Deny) else ''}".strip())
    if not decision.arguments:
        return arguments, ""
    edited = _parse(tool, as_text({**arguments, **decision.arguments}))
    return edited, f"[Approved with changed arguments: {as_text(decision.arguments)}]\n"


async def _timed(tool: Tool, arguments: dict[str, Any], context: Context[Any]) -> object:
    try:
        async with asyncio.timeout(tool.timeout_s) as deadline:
            return await tool.run(arguments, context)
    except TimeoutError:
        if deadline.expired():
            raise _Failed(f"{tool.name} did not finish in {tool.timeout_s:g} seconds.") from None
        raise
