"""Running an agent on its branch, so that it always hands something back."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, cast

from earmark.agents import host as protocols
from earmark.agents.callbacks import FAULTS
from earmark.agents.errors import GuardRefused, SetupError, Stopped
from earmark.agents.findings import gather
from earmark.agents.messages import Attachment, Message, Reply, ToolResults, User
from earmark.agents.result import COMPLETED, AgentResult, OutputT
from earmark.agents.text import as_text, clip
from earmark.orchestrator import events
from earmark.orchestrator.runtime.records import agent_entry, restore_agent
from earmark.orchestrator.runtime.resume.recorded_messages import RecordedMessages
from earmark.orchestrator.runtime.state.branch import BranchState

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
    state: BranchState,
    agent: protocols.Workable[OutputT],
    messages: list[Message],
    label: str,
    rewrite: Rewrite | None = None,
) -> AgentResult[OutputT]:
    """Only cancellation is raised. The result is recorded, and the branch closed, in any case."""
    if journal := state.run_state.journal:
        if state.earlier and state.earlier.is_final and (kept := restore_agent(journal, state.path, agent)):
            state.run_state.results[state.path] = kept
            await state.close(kept.stop_reason)
            return kept
        messages = RecordedMessages(journal, state.path, messages)
    output, reason, message, start = None, "cancelled", f"{state.path} was cancelled.", len(messages)
    error: BaseException | None = None
    if state.watched:
        state.emit(events.AgentStarted, name=agent.name, task=label)
    try:
        with state.interruptible():
            output = await _work(state, agent, messages, rewrite)
        reason, message = COMPLETED, ""
    except Stopped as stop:
        error, reason, message = stop, stop.reason, str(stop)
        stop.spent = state.spent
    except FAULTS as bug:
        error, reason, message = bug, "agent_error", describe(state, bug)
    finally:
        if state.stop_reason and error is None:
            reason, message = state.stop_reason.code, state.stop_reason.message
        try:
            await state.close(reason)
        finally:
            result = _result(state, agent, messages, start, output, reason, message, error)
            state.run_state.results[state.path] = result
            if journal:
                state.save(reason, [agent_entry(journal, result)])
    return result


async def _work(
    state: BranchState, agent: protocols.Workable[OutputT], messages: list[Message], rewrite: Rewrite | None
) -> OutputT:
    opening = len(messages)
    try:
        return await agent.work(cast(protocols.Branch, state), messages)
    except GuardRefused:
        if not (rewrite and len(messages) == opening and (request := await rewrite())):
            raise
    messages[-1] = request
    return await agent.work(cast(protocols.Branch, state), messages)


def describe(state: BranchState, bug: BaseException) -> str:
    return f"{state.path} raised {type(bug).__name__}: {clip(str(bug), 500)}"


def _result(
    state: BranchState,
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
        path=state.path,
        role=state.role,
        name=agent.name,
        stop_reason=reason,
        message=message,
        output=output,
        text=text,
        findings=findings,
        share=state.share,
        spent=state.spent,
        assumed=state.assumed,
        steps=state.steps,
        adaptations=state.adaptations,
        messages=list(messages),
        error=error,
    )


def _findings(agent: protocols.Workable[Any], messages: Sequence[Message]) -> str:
    try:
        return agent.findings(messages)
    except FAULTS:  # an override with a bug must not lose what was paid for
        return gather(messages)
