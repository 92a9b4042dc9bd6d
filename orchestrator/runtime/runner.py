"""Running an agent on its branch, so that it always hands something back."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, cast

from earmark.agents import branch as protocols
from earmark.agents.callbacks import FAULTS
from earmark.agents.errors import GuardRefused, SetupError, Stopped
from earmark.agents.findings import gather
from earmark.agents.messages import Attachment, Message, Reply, ToolResults, User
from earmark.agents.result import COMPLETED, AgentResult, OutputT
from earmark.agents.text import as_text, clip
from earmark.orchestrator import events
from earmark.orchestrator.runtime.records import agent_entry, restore_agent
from earmark.orchestrator.runtime.resume.tape import Tape
from earmark.orchestrator.runtime.tree.scope import Scope

Rewrite: TypeAlias = Callable[[], Awaitable[User | None]]
"""Writes an agent's request again, after a guard has refused its first call."""


def opening(task: str, history: Sequence[Message] = (), attachments: Sequence[Attachment] = ()) -> list[Message]:
    if not isinstance(task, str) or not task.strip():
        raise SetupError("The task must be text, and not empty.")
    history, attachments = tuple(history), tuple(attachments)
    if not all(isinstance(message, User | Reply | ToolResults) for message in history):
        raise SetupError("history must be the messages of an earlier result, or User and Reply objects.")
    if not all(isinstance(each, Attachment) for each in attachments):
        raise SetupError("Each attachment must be an Attachment, like Attachment.from_path('chart.png').")
    return [*history, User(task, attachments)]


async def perform(
    scope: Scope,
    agent: protocols.Workable[OutputT],
    messages: list[Message],
    label: str,
    rewrite: Rewrite | None = None,
) -> AgentResult[OutputT]:
    """Only cancellation is raised. The result is recorded, and the branch closed, in any case."""
    if journal := scope.shared.journal:
        if scope.earlier and scope.earlier.is_final and (kept := restore_agent(journal, scope.path, agent)):
            scope.shared.results[scope.path] = kept
            await scope.close(kept.stop_reason)
            return kept
        messages = Tape(journal, scope.path, messages)
    output, reason, message, start = None, "cancelled", f"{scope.path} was cancelled.", len(messages)
    error: BaseException | None = None
    if scope.watched:
        scope.emit(events.AgentStarted, name=agent.name, task=label)
    try:
        with scope.interruptible():
            output = await _work(scope, agent, messages, rewrite)
        reason, message = COMPLETED, ""
    except Stopped as stop:
        error, reason, message = stop, stop.reason, str(stop)
        stop.spent = scope.spent
    except FAULTS as bug:
        error, reason, message = bug, "agent_error", describe(scope, bug)
    finally:
        if scope.ending and error is None:
            reason, message = scope.ending.code, scope.ending.message
        try:
            await scope.close(reason)
        finally:
            result = _result(scope, agent, messages, start, output, reason, message, error)
            scope.shared.results[scope.path] = result
            if journal:
                scope.save(reason, [agent_entry(journal, result)])
    return result


async def _work(
    scope: Scope, agent: protocols.Workable[OutputT], messages: list[Message], rewrite: Rewrite | None
) -> OutputT:
    opening = len(messages)
    try:
        return await agent.work(cast(protocols.Branch, scope), messages)
    except GuardRefused:
        if not (rewrite and len(messages) == opening and (request := await rewrite())):
            raise
    messages[-1] = request
    return await agent.work(cast(protocols.Branch, scope), messages)


def describe(scope: Scope, bug: BaseException) -> str:
    return f"{scope.path} raised {type(bug).__name__}: {clip(str(bug), 500)}"


def _result(
    scope: Scope,
    agent: protocols.Workable[Any],
    messages: list[Message],
    start: int,
    output: Any,
    reason: str,
    message: str,
    error: BaseException | None,
) -> AgentResult[Any]:
    if reason == COMPLETED:
        text, findings = as_text(output), ""
    else:
        text = findings = _findings(agent, work := messages[start:])
        if isinstance(error, GuardRefused):  # the guards last passed the prompt that led to the newest reply
            newest = max((index for index, each in enumerate(work) if isinstance(each, Reply)), default=0)
            text = _findings(agent, work[:newest])
    return AgentResult(
        path=scope.path,
        role=scope.role,
        name=agent.name,
        stop_reason=reason,
        message=message,
        output=output,
        text=text,
        findings=findings,
        share=scope.share,
        spent=scope.spent,
        assumed=scope.assumed,
        steps=scope.steps,
        adaptations=scope.adaptations,
        messages=list(messages),
        error=error,
    )


def _findings(agent: protocols.Workable[Any], messages: Sequence[Message]) -> str:
    try:
        return agent.findings(messages)
    except FAULTS:  # an override with a bug must not lose what was paid for
        return gather(messages)
