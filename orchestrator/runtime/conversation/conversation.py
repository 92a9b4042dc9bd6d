"""A conversation on a branch: what stands between an agent's loop and the attempt path."""

from collections.abc import Sequence
from functools import partial

from earmark.agents.errors import Stopped
from earmark.agents.host import Settings
from earmark.agents.messages import Message, Reply, ToolResults, User
from earmark.agents.toolbox import not_run
from earmark.orchestrator import events
from earmark.orchestrator.budget.money import to_usd
from earmark.orchestrator.providers.transport import ChunkSink, StreamChunk
from earmark.orchestrator.runtime.attempt.retry import attempt_with_retries
from earmark.orchestrator.runtime.conversation import remedies
from earmark.orchestrator.runtime.conversation.agent_call import AgentCall, CallDoesNotFit
from earmark.orchestrator.runtime.conversation.transcript import Transcript
from earmark.orchestrator.runtime.observer import ObserverError
from earmark.orchestrator.runtime.resume.recorded_messages import RecordedMessages
from earmark.orchestrator.runtime.resume.replies import RecordedReply, recall_reply
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.store.journal import Entry

_MAX_REMEDIES = 8
"""For one step. After that the defaults apply, whatever the policy would say."""


class Conversation:
    __slots__ = ("_call", "_messages", "_reader", "_state", "_transcript", "_warned_at", "records")

    def __init__(
        self, state: BranchState, settings: Settings, messages: list[Message], reader: ChunkSink | None = None
    ) -> None:
        self._state, self._messages, self._reader = state, messages, reader
        self._transcript = Transcript(state.settings.routes[settings.model], settings, messages)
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
                return self._accept(await attempt_with_retries(call))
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
        if state.top_up_source or state.settings.policy is not None:
            call.may_ask = CallDoesNotFit.KINDS
        if self._reader or state.settings.streams_text:
            call.kind, call.sink, call.holder = "stream", self._on_chunk, self._reader
        if self._transcript.settings.schema:
            call.kind = "structured"
        if self.records is not None:
            call.record = partial(self._entries, self.records)
        return call

    async def _on_chunk(self, chunk: StreamChunk) -> None:
        if chunk.text and (row := self._call.row):
            if self._state.settings.streams_text:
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
            self._state.stop(call.stop_reason)
        return reply

    def _keep(self, reply: Reply | None) -> None:
        """A reply that was paid for counts among the findings, even though the agent can't go on from it."""
        if reply and self._accept(reply).tool_calls:
            self.add(ToolResults(not_run(reply.tool_calls, "This call was not run.")))

    def _entries(self, records: RecordedMessages, reply: Reply) -> Sequence[Entry]:
        call, row = self._call, self._call.row
        assert row
        steps, mark = self._state.steps + 1, call.transcript.mark
        return RecordedReply(reply, steps, mark, row.input_bound, row.output_limit, call.stop_reason).entries(records)

    async def _replayed(self, records: RecordedMessages) -> Reply | None:
        """The reply that this step has already paid for. A write-up is passed over if there is now money to go on."""
        state, recovery = self._state, self._state.run_state.recovery
        self._transcript = transcript = remedies.replayed(state, self._transcript, records)
        has_more_money = bool(recovery and recovery.extra and not state.has_own_share)
        if not (recorded := recall_reply(records, skip_write_up=has_more_money)):
            return None
        records.append(reply := recorded.reply)
        if recorded.request == transcript.mark:  # the very same request, so its thinking and its usage still hold
            transcript.add_fresh(reply, recorded.input_bound, recorded.output_limit)
        else:
            transcript.add(reply)
            transcript.last, reply.items = reply, ()
        state.count_step(at_least=recorded.steps)
        if recorded.stop_reason:
            state.stop(recorded.stop_reason)
        if reply.text and self._reader:
            await self._reader(StreamChunk(reply.text))
        return reply
