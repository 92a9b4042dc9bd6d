"""A branch, as applications and agents use it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, cast, overload

from typing_extensions import TypedDict

from earmark.agents.agent import Agent
from earmark.agents.errors import RunNotPermitted, Stopped
from earmark.agents.host import Model, Settings, Workable
from earmark.agents.messages import Attachment, Message, Reply
from earmark.agents.result import AgentResult, OutputT
from earmark.guards import Effort, Limits, Refusal
from earmark.guards.amounts import EXACT, Amount
from earmark.guards.limits import narrow
from earmark.orchestrator.budget.money import to_pico
from earmark.orchestrator.ledger import CallSettlement, Row
from earmark.orchestrator.runtime.attempt.guarding import Quote, check_guards
from earmark.orchestrator.runtime.attempt.hold import Hold
from earmark.orchestrator.runtime.conversation.conversation import Conversation
from earmark.orchestrator.runtime.observer import ObserverError
from earmark.orchestrator.runtime.reply_stream import ReplyStream
from earmark.orchestrator.runtime.resume import fingerprint
from earmark.orchestrator.runtime.resume.purchases import Purchases
from earmark.orchestrator.runtime.resume.recorded_messages import RecordedMessages
from earmark.orchestrator.runtime.resume.recovery import WAITING
from earmark.orchestrator.runtime.runner import opening, perform
from earmark.orchestrator.runtime.state.branch import BranchState

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

T = TypeVar("T")


class CallOptions(TypedDict, total=False):
    """As on `Agent`, except that a `max_tokens` given without a `min_tokens` is never lowered."""

    instructions: str
    history: Sequence[Message]
    attachments: Sequence[Attachment]
    max_tokens: int
    min_tokens: int
    effort: Effort
    cache: bool
    repairs: int
    fallbacks: Sequence[Model]
    hosted_tools: Sequence[Mapping[str, Any]]
    extra_body: Mapping[str, Any]
    ceiling: Amount


class Branch(BranchState):
    """A part of a run that can spend: the run itself, or a child with or without a share of its own."""

    @asynccontextmanager
    async def child(self, name: str, *, usd: Amount | None = None, limits: Limits | None = None) -> AsyncIterator[Self]:
        """Set `usd` aside until the block ends. Without it, the child spends from, and queues on, this branch."""
        child = self.open(name, None if usd is None else to_pico(usd, "share"), limits=limits)
        try:
            yield child
        finally:
            await child.close()

    async def call(
        self, model: Model, prompt: str, *, output_type: type[Any] | None = None, **options: Unpack[CallOptions]
    ) -> Reply:
        """One guarded, metered call, with its retries. With `output_type`, `reply.output` is the parsed answer."""
        agent, messages = self._asking(model, prompt, output_type, options)
        with nullcontext() if self.deadline is None else self.interruptible():
            if output_type is None:
                reply = await Conversation(self, agent.settings(self), messages).reply()
            else:
                reply = await self._typed(agent, messages)
        await self.commit()  # the application may act on the reply, so a crash must not replace it by another
        return reply

    async def _typed(self, agent: Agent[Any], messages: list[Message]) -> Reply:
        start = len(messages)
        try:
            output = await agent.work(self, messages)
        except Stopped as stop:
            stop.spent = EXACT.add(stop.spent, _cost(messages[start:], unless=stop))
            raise
        reply = next(message for message in reversed(messages) if isinstance(message, Reply))
        reply.output, reply.cost = output, _cost(messages[start:])
        return reply

    def stream(self, model: Model, prompt: str, **options: Unpack[CallOptions]) -> ReplyStream:
        """The same as `call`, read as it is written: `async with branch.stream(...) as stream`."""
        agent, messages = self._asking(model, prompt, None, options)
        return ReplyStream(self, agent.settings(self), messages)

    async def run(
        self,
        agent: Workable[OutputT],
        task: str,
        *,
        usd: Amount | None = None,
        history: Sequence[Message] = (),
        attachments: Sequence[Attachment] = (),
    ) -> AgentResult[OutputT]:
        """Run an agent on a child of this branch. A stop is part of the result, and is not raised."""
        messages = opening(task, history, attachments)
        result = await perform(self._open_for(agent, messages, usd), agent, messages, task)
        await self.commit()
        return result

    async def spawn(
        self, agent: Workable[OutputT], task: str, usd: Amount | None, cut_short: list[str]
    ) -> AgentResult[OutputT]:
        messages = opening(task)
        child = self._open_for(agent, messages, usd)
        try:
            result = await perform(child, agent, messages, task)
        except asyncio.CancelledError:
            if (found := self.run_state.results[child.path]) and found.text:
                cut_short.append(found.report)
            raise
        if self.stop_reason and result.text:  # the caller was stopped too, and may no longer be waiting for this
            cut_short.append(result.report)
        if result.stop_reason == WAITING:
            raise RunNotPermitted(self.wait_for(None))
        await self.commit()
        return result

    def _open_for(self, agent: Workable[Any], messages: Sequence[Message], usd: Amount | None) -> Self:
        self.check_models(agent)
        key = ""
        if self.run_state.journal:  # an agent may give a helper the same task at two of its steps
            key = f"{self.steps if self.role else 0} {fingerprint.of_messages(messages)}|{fingerprint.of_agent(agent)}"
        return self.open(agent.name, None if usd is None else to_pico(usd, "share"), role=agent.role, key=key)

    async def pay(self, name: str, usd: Amount, work: Callable[[], Awaitable[T]], *, key: str | None = None) -> T:
        """Hold `usd`, await `work`, and charge it. Work that fails is charged too, since it may have been billed.

        A resumed run is handed the recorded result. Give a `key` if purchases of one name may come in another order.
        """
        if (purchases := self._purchases) is None:
            return await self.charge_for(name, usd, work)
        place = purchases.place_of(name, to_pico(usd, f"price of {name}"), key, work)
        if recalled := purchases.recall(place, name, work):
            return cast(T, recalled[0])

        async def recorded() -> T:
            purchases.record(place, work, value := await work())
            return value

        try:
            value = await self.charge_for(name, usd, recorded)
        except BaseException:
            purchases.failed(place, key, work)
            raise
        await self.commit()
        return value

    @cached_property
    def _purchases(self) -> Purchases | None:
        return Purchases(self.run_state.journal, self.path) if self.run_state.journal else None

    async def charge_for(self, name: str, usd: Amount, work: Callable[[], Awaitable[T]]) -> T:
        price = to_pico(usd, f"price of {name}")
        await check_guards(self, "tool", name, Quote(price))
        charge = Hold(self, Row(self.run_state.new_call_id(), self.identity, "tool", name, "tool", price))
        try:
            await charge.announce()
            value = await charge.send(None, None, work)
            charge.settle(price, "measured")
        except BaseException as error:
            charge.fail(error)
            await charge.report()
            raise
        try:
            await charge.report()
        except ObserverError as error:  # the result was paid for, so it is returned, and the branch stops after it
            self.stop_reason = self.stop_reason or Refusal(error.reason, str(error))
        return value

    @overload
    def client(self, provider: Literal["anthropic"], *, ceiling: Amount | None = None) -> "AsyncAnthropic": ...
    @overload
    def client(self, provider: Literal["openai"], *, ceiling: Amount | None = None) -> "AsyncOpenAI": ...
    @overload
    def client(self, provider: str, *, ceiling: Amount | None = None) -> Any: ...
    def client(self, provider: str, *, ceiling: Amount | None = None) -> Any:
        """A stock async SDK client whose every request passes this branch's guards and ledger."""
        from earmark.orchestrator.runtime.scoped_clients import scoped_client

        return scoped_client(self, provider, None if ceiling is None else to_pico(ceiling, "ceiling"))

    @property
    def calls(self) -> list[CallSettlement]:
        """The attempts that have ended, here and below."""
        below = f"{self.path}/" if self.parent else ""
        rows = (row for row in self.run_state.rows if row.basis and f"{row.identity.agent}/".startswith(below))
        return [row.settlement() for row in rows]

    def converse(self, settings: Settings, messages: list[Message]) -> Conversation:
        if self.role:
            self.adopt(settings.limits)
        return Conversation(self, settings, messages)

    def adopt(self, limits: Limits | None) -> None:
        """Apply the limits of the agent that works here."""
        self.chain = self.run_state.chain(narrow(self.inherited.limits, limits)) if limits else self.inherited

    def check_models(self, agent: Workable[Any]) -> None:
        """Raise now if any model that the agent could come to use has no key or no price."""
        for member in agent.team():
            settings = member.settings(self)
            for model in (settings.model, *settings.fallbacks):
                if unpriced := self.run_state.routes[model].unpriced:
                    raise self.refuse(unpriced)

    def _asking(
        self, model: Model, prompt: str, output_type: type[Any] | None, options: CallOptions
    ) -> tuple[Agent[Any], list[Message]]:
        settings: dict[str, Any] = dict(options)
        messages = opening(prompt, settings.pop("history", ()), settings.pop("attachments", ()))
        if "max_tokens" in settings:
            settings.setdefault("min_tokens", settings["max_tokens"])
        agent = Agent(model, output_type=output_type, name="call", **settings)
        if journal := self.run_state.journal:
            asked = fingerprint.digest(
                agent.fingerprint_parts, fingerprint.of_messages(messages), agent.max_tokens, agent.effort
            )
            messages = RecordedMessages(journal, self.path, messages, journal.thread(self.path, asked))
        return agent, messages


def _cost(messages: Sequence[Message], unless: Stopped | None = None) -> Decimal:
    """What the replies cost, leaving out one that an observer's error has already counted."""
    counted = unless.reply if isinstance(unless, ObserverError) else None
    total = Decimal(0)
    for message in messages:
        if isinstance(message, Reply) and message is not counted:
            total = EXACT.add(total, message.cost)
    return total
