"""A conversation on a branch: what stands between an agent's loop and the attempt path."""

from functools import partial

from earmark.agents.branch import Settings
from earmark.agents.errors import Stopped
from earmark.agents.messages import Message, Reply, ToolResults, User
from earmark.agents.toolbox import not_run
from earmark.orchestrator import events
from earmark.orchestrator.budget.money import to_usd
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.transport import ChunkSink, StreamChunk
from earmark.orchestrator.runtime.call.attempt import attempt
from earmark.orchestrator.runtime.call.retry import retry
from earmark.orchestrator.runtime.observer import ObserverError
from earmark.orchestrator.runtime.resume.tape import Tape
from earmark.orchestrator.runtime.talk import remedies, replay
from earmark.orchestrator.runtime.talk.fit import Fit, Short
from earmark.orchestrator.runtime.talk.transcript import Transcript
from earmark.orchestrator.runtime.tree.scope import Scope

_MAX_REMEDIES = 8
"""For one step. After that the defaults apply, whatever the policy would say."""


class Conversation:
    __slots__ = ("_fit", "_messages", "_reader", "_scope", "_transcript", "_warned_at", "tape")

    def __init__(
        self, scope: Scope, settings: Settings, messages: list[Message], reader: ChunkSink | None = None
    ) -> None:
        self._scope, self._messages, self._reader = scope, messages, reader
        self._transcript = Transcript(scope.shared.routes[settings.model], settings, messages)
        self._warned_at = 0
        self.tape = messages if isinstance(messages, Tape) else None

    @property
    def is_over(self) -> bool:
        return self._scope.ending is not None

    @property
    def position(self) -> int:
        return len(self._messages)

    def add(self, message: Message) -> None:
        self._messages.append(message)
        self._transcript.add(message)

    async def reply(self) -> Reply:
        scope = self._scope
        warned = scope.history.idle_steps != self._warned_at and self._warn()
        if self.tape is not None and (reply := await self._replayed(self.tape)):
            return reply
        if warned:
            scope.adapted("warned_of_loop", "one more step like the last would stop it")
        fit, tries = self._draft(), 0
        while True:
            try:
                try:
                    return self._accept(await attempt(fit))
                except CallFailed as failure:
                    return self._accept(await retry(fit, failure))
            except Short as short:
                changed = tries < _MAX_REMEDIES and await remedies.for_shortage(
                    scope, self._transcript, short, self._messages
                )
                if not changed:
                    fit.may_ask -= {short.of}
            except ObserverError as error:
                error.spent = to_usd(fit.spent)
                self._keep(error.reply)
                raise
            except Stopped as stop:
                stop.spent = to_usd(fit.spent)
                may_clip = tries < _MAX_REMEDIES
                if fit.delivered or not (changed := remedies.for_failure(scope, self._transcript, stop, may_clip)):
                    raise
            self._transcript, tries = changed or self._transcript, tries + 1
            fit = self._draft().following(fit)

    def _warn(self) -> bool:
        """Tell the model, once, that it is a step away from being stopped as stuck."""
        history = self._scope.history
        self._warned_at = history.idle_steps
        if warning := self._scope.chain.warning(history):
            self._transcript.add(User(warning))
        return bool(warning)

    def _draft(self) -> Fit:
        scope = self._scope
        self._fit = fit = Fit(scope, self._transcript)
        if scope.sponsor or scope.shared.policy is not None:
            fit.may_ask = Short.KINDS
        if self._reader or scope.shared.streams_text:
            fit.kind, fit.sink, fit.holder = "stream", self._on_chunk, self._reader
        if self._transcript.settings.schema:
            fit.kind = "structured"
        if self.tape is not None:
            fit.record = partial(replay.entries, self.tape, fit)
        return fit

    async def _on_chunk(self, chunk: StreamChunk) -> None:
        if chunk.text and (row := self._fit.row):
            if self._scope.shared.streams_text:
                self._scope.emit(events.TextDelta, call_id=row.call_id, text=chunk.text)
            if self._reader:
                self._fit.delivered = True
                await self._reader(chunk)

    def _accept(self, reply: Reply) -> Reply:
        fit = self._fit
        assert fit.row
        self._messages.append(reply)
        self._transcript.add_fresh(reply, fit.row.input_bound, fit.row.output_limit)
        if fit.ending:
            self._scope.adapted("wrote_up", "its last affordable call was a write-up of its findings")
            self._scope.ending = self._scope.ending or fit.ending
        return reply

    def _keep(self, reply: Reply | None) -> None:
        """A reply that was paid for counts among the findings, even though the agent can't go on from it."""
        if reply and self._accept(reply).tool_calls:
            self.add(ToolResults(not_run(reply.tool_calls, "This call was not run.")))

    async def _replayed(self, tape: Tape) -> Reply | None:
        self._transcript = remedies.replayed(self._scope, self._transcript, tape)
        reply = replay.recall(tape, self._transcript, self._scope)
        if reply and reply.text and self._reader:
            await self._reader(StreamChunk(reply.text))
        return reply
