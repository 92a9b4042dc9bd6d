"""Running an agent on its branch, so that it always hands something back."""

from collections.abc import Sequence
from typing import Any, cast

from earmark.agents import branch as protocols
from earmark.agents.errors import SetupError, Stopped
from earmark.agents.findings import gather
from earmark.agents.messages import Attachment, Message, Reply, ToolResults, User
from earmark.agents.result import COMPLETED, AgentResult, OutputT
from earmark.agents.text import as_text, clip
from earmark.orchestrator import events
from earmark.orchestrator.runtime.records import agent_entry, restore_agent
from earmark.orchestrator.runtime.resume.tape import Tape
from earmark.orchestrator.runtime.tree.scope import Scope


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
    scope: Scope, agent: protocols.Workable[OutputT], messages: list[Message], label: str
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
            output = await agent.work(cast(protocols.Branch, scope), messages)
        reason, message = COMPLETED, ""
    except Stopped as stop:
        error, reason, message = stop, stop.reason, str(stop)
        stop.spent = scope.spent
    except Exception as bug:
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


def describe(scope: Scope, bug: Exception) -> str:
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
        text = as_text(output)
    else:
        try:
            text = agent.findings(messages[start:])
        except Exception:  # an override with a bug must not lose what was paid for
            text = gather(messages[start:])
        if agent.output_type is str:
            output = text or None
    return AgentResult(
        path=scope.path,
        role=scope.role,
        name=agent.name,
        stop_reason=reason,
        message=message,
        output=output,
        text=text,
        share=scope.share,
        spent=scope.spent,
        assumed=scope.assumed,
        steps=scope.steps,
        adaptations=scope.adaptations,
        messages=list(messages),
        error=error,
    )
