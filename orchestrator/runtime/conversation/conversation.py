"""A conversation on a branch: what stands between an agent's loop and the attempt path."""

from functools import partial

from earmark.agents.errors import Stopped
from earmark.agents.host import Settings
from earmark.agents.messages import Message, Reply, ToolResults, User
from earmark.agents.toolbox import not_run
from earmark.orchestrator import events
from earmark.orchestrator.budget.money import to_usd
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.transport import ChunkSink, StreamChunk
from earmark.orchestrator.runtime.attempt.attempt import attempt
from earmark.orchestrator.runtime.attempt.retry import retry
from earmark.orchestrator.runtime.conversation import remedies, replay
from earmark.orchestrator.runtime.conversation.agent_call import AgentCall, CallDoesNotFit
from earmark.orchestrator.runtime.conversation.transcript import Transcript
from earmark.orchestrator.runtime.observer import ObserverError
from earmark.orchestrator.runtime.resume.recorded_messages import RecordedMessages
from earmark.orchestrator.runtime.state.branch import BranchState

_MAX_REMEDIES = 8
"""For one step. After that the defaults apply, whatever the policy would say."""


class Conversation:
    __slots__ = ("_call", "_messages", "_reader", "_state", "_transcript", "_warned_at", "records")

    def __init__(
        self, state: BranchState, settings: Settings, messages: list[Message], reader: ChunkSink | None = None
    ) -> None:
        self._state, self._messages, self._reader = state, messages, reader
        self._transcript = Transcript(state.run_state.routes[settings.model], settings, messages)
        self._warned_at = 0
        self.records = messages if isinstance(messages, RecordedMessages) else None

    @property
    def is_over(self) -> bool:
        return self._state.stop_reason is not None

    @property
    def position(self) -> int:
        return len(self._messages)

    def add(self, message: Message) -> None:
        self._messages.append(message)
        self._transcript.add(message)

    async def reply(self) -> Reply:
        state = self._state
        warned = state.history.idle_steps != self._warned_at and self._warn()
        if self.records is not None and (reply := await self._replayed(self.records)):
            return reply
        if warned:
            state.adapted("warned_of_loop", "one more step like the last would stop it")
        call, tries = self._next_call(), 0
        while True:
            try:
                try:
                    return self._accept(await attempt(call))
                except CallFailed as failure:
                    return self._accept(await retry(call, failure))
            except CallDoesNotFit as short:
                changed = tries < _MAX_REMEDIES and await remedies.for_shortage(
                    state, self._transcript, short, self._messages
                )
                if not changed:
                    call.may_ask -= {short.of}
            except ObserverError as error:
                error.spent = to_usd(call.spent)
                self._keep(error.reply)
                raise
            except Stopped as stop:
                stop.spent = to_usd(call.spent)
                may_clip = tries < _MAX_REMEDIES
                if call.delivered or not (changed := remedies.for_failure(state, self._transcript, stop, may_clip)):
                    raise
            self._transcript, tries = changed or self._transcript, tries + 1
            call = self._next_call().following(call)

    def _warn(self) -> bool:
        """Tell the model, once, that it is a step away from being stopped as stuck."""
        history = self._state.history
        self._warned_at = history.idle_steps
        if warning := self._state.chain.warning(history):
            self._transcript.add(User(warning))
        return bool(warning)

    def _next_call(self) -> AgentCall:
        state = self._state
        self._call = call = AgentCall(state, self._transcript)
        if state.top_up_source or state.run_state.policy is not None:
            call.may_ask = CallDoesNotFit.KINDS
        if self._reader or state.run_state.streams_text:
            call.kind, call.sink, call.holder = "stream", self._on_chunk, self._reader
        if self._transcript.settings.schema:
            call.kind = "structured"
        if self.records is not None:
            call.record = partial(replay.entries, self.records, call)
        return call

    async def _on_chunk(self, chunk: StreamChunk) -> None:
        if chunk.text and (row := self._call.row):
            if self._state.run_state.streams_text:
                self._state.emit(events.TextDelta, call_id=row.call_id, text=chunk.text)
            if self._reader:
                self._call.delivered = True
                await self._reader(chunk)

    def _accept(self, reply: Reply) -> Reply:
        call = self._call
        assert call.row
        self._messages.append(reply)
        self._transcript.add_fresh(reply, call.row.input_bound, call.row.output_limit)
        if call.stop_reason:
            self._state.adapted("wrote_up", "its last affordable call was a write-up of its findings")
            self._state.stop_reason = self._state.stop_reason or call.stop_reason
        return reply

    def _keep(self, reply: Reply | None) -> None:
        """A reply that was paid for counts among the findings, even though the agent can't go on from it."""
        if reply and self._accept(reply).tool_calls:
            self.add(ToolResults(not_run(reply.tool_calls, "This call was not run.")))

    async def _replayed(self, recorded: RecordedMessages) -> Reply | None:
        self._transcript = remedies.replayed(self._state, self._transcript, recorded)
        reply = replay.recall(recorded, self._transcript, self._state)
        if reply and reply.text and self._reader:
            await self._reader(StreamChunk(reply.text))
        return reply
