"""The runtime: the settings and connections that runs share."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from typing_extensions import TypedDict

from earmark.agents.agent import Agent
from earmark.agents.approval import Approver
from earmark.agents.callbacks import functions, is_async
from earmark.agents.errors import RunNotPermitted, SetupError
from earmark.agents.messages import Attachment, Message
from earmark.agents.result import OutputT
from earmark.agents.shield import to_completion
from earmark.guards import AnyGuard, Chain, Limits, Refusal
from earmark.guards.amounts import Amount
from earmark.guards.limits import Named, narrow
from earmark.orchestrator.budget.envelope import Envelope
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.budget.prices import Price
from earmark.orchestrator.ledger import Account, CallReservation, CallSettlement
from earmark.orchestrator.ledger.rows import check_name
from earmark.orchestrator.policy import Policy
from earmark.orchestrator.providers.provider import Provider, SdkClient
from earmark.orchestrator.providers.routes import Routes
from earmark.orchestrator.providers.throttle import RateLimit
from earmark.orchestrator.runtime import lifecycle
from earmark.orchestrator.runtime.agent_runner import check_models, run_agent
from earmark.orchestrator.runtime.blocking import run_blocking
from earmark.orchestrator.runtime.branch import Branch, branch_of
from earmark.orchestrator.runtime.log import find_log
from earmark.orchestrator.runtime.observer import CallCostObserver
from earmark.orchestrator.runtime.opening import opening_messages
from earmark.orchestrator.runtime.result import Result, Status
from earmark.orchestrator.runtime.resume import fingerprint
from earmark.orchestrator.runtime.resume.admission import run_request
from earmark.orchestrator.runtime.resume.recovery import WAITING
from earmark.orchestrator.runtime.run_stream import RunStream
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.state.lifetime import now
from earmark.orchestrator.runtime.state.run import RunState
from earmark.orchestrator.runtime.state.settings import Listener, RunSettings
from earmark.orchestrator.runtime.workflow.local_executor import run_workflow
from earmark.orchestrator.runtime.workflow.workflow import Workflow
from earmark.orchestrator.store.store import Store

if TYPE_CHECKING:
    from structlog.typing import BindableLogger

T = TypeVar("T")

_MAX_CHAINS = 256


class EnvelopeOptions(TypedDict, total=False):
    """The options of `Runtime.envelope`. Those that a runtime has too replace the runtime's."""

    tenant: str | None
    feature: str | None
    run_id: str | None
    deps: object
    """Whatever the tools need. They get it as `context.deps`."""
    deadline_s: float | None
    patient: bool
    """Whether to use a provider's cheaper, slower tier where it has one."""
    limits: Limits | None
    guards: Sequence[AnyGuard]
    """They run after the runtime's."""
    observer: CallCostObserver | None
    policy: Policy | None
    approver: Approver | None
    listeners: Sequence[Listener]


class RunOptions(EnvelopeOptions, total=False):
    """The options of `Runtime.run`."""

    history: Sequence[Message]
    attachments: Sequence[Attachment]


class Runtime:
    """Use it with `async with` to keep its connections open between runs.

    Args:
        store: A `Store`, a SQLite file's path or a postgresql:// URL. Without one, the books are in memory.
        guards: Run after the nine built-in ones, in order.
        providers: Hosts of your own. One replaces the built-in provider of its prefix.
        clients: An async SDK client or a base URL, by provider prefix or by a model's full name.
        prices: Your own, by a model's full name.
        rate_limits: By provider prefix.
        listeners: Plain functions that are given every event as it happens. They must not block.
        logger: A structlog logger, in place of the host's configuration.
        limits, observer, policy, approver: For runs that don't name their own.
    """

    def __init__(
        self,
        *,
        store: Store | str | Path | None = None,
        guards: Iterable[AnyGuard] = (),
        providers: Iterable[Provider] = (),
        clients: "Mapping[str, str | SdkClient] | None" = None,
        prices: Mapping[str, Price] | None = None,
        rate_limits: Mapping[str, RateLimit] | None = None,
        limits: Limits | None = None,
        observer: CallCostObserver | None = None,
        policy: Policy | None = None,
        approver: Approver | None = None,
        listeners: Iterable[Listener] = (),
        logger: "BindableLogger | None" = None,
    ) -> None:
        self._guards, self._listeners = functions(guards, "guards"), _listeners(listeners)
        self._routes = Routes(providers, clients=clients, prices=prices, rate_limits=rate_limits)
        self._limits, self._logger = limits or Limits(), logger
        self._observer, self._policy, self._approver = observer, policy, approver
        self.store: Store | Any = store if store is None or isinstance(store, Store) else Store(store)
        """None without one. The type spares a program that gave a store from checking for that."""
        self._chains: dict[Named, Chain] = {}

    async def __aenter__(self) -> Self:
        if self.store:
            await self.store.__aenter__()
        self._routes.enter()
        return self

    async def __aexit__(self, *_: object) -> None:
        closing: list[Awaitable[None]] = [self.store.__aexit__()] if self.store else []
        if connections := self._routes.leave():
            closing.append(connections)
        if closing:
            await to_completion(_each(closing))

    @asynccontextmanager
    async def envelope(self, envelope: Envelope | Amount, **options: Unpack[EnvelopeOptions]) -> AsyncIterator[Branch]:
        """A run for your own control flow. Leaving the block ends and settles whatever is still in flight."""
        envelope = Envelope.of(envelope)
        async with self:
            run = await self._start(self._settings(envelope.cap, options), envelope, fingerprint.OWN_CONTROL_FLOW)
            async with lifecycle.running(run) as root:
                yield branch_of(root)

    async def run(
        self,
        work: Agent[OutputT] | Workflow[OutputT],
        task: str,
        envelope: Envelope | Amount,
        **options: Unpack[RunOptions],
    ) -> Result[OutputT]:
        """Run a workflow or one agent. It raises only before any money is spent; later trouble is in the result."""
        return await self._run(work, task, envelope, options, None)

    def run_sync(
        self,
        work: Agent[OutputT] | Workflow[OutputT],
        task: str,
        envelope: Envelope | Amount,
        **options: Unpack[RunOptions],
    ) -> Result[OutputT]:
        """`run`, for a program that has no event loop."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise SetupError("An event loop is already running here; use `await runtime.run(...)`.")
        return run_blocking(self.run(work, task, envelope, **options))

    def stream(
        self,
        work: Agent[OutputT] | Workflow[OutputT],
        task: str,
        envelope: Envelope | Amount,
        *,
        text: bool = True,
        **options: Unpack[RunOptions],
    ) -> RunStream[OutputT]:
        """`run`, with its events. With `text`, calls are streamed and their text comes as it is written."""
        return RunStream(lambda stream: self._run(work, task, envelope, options, stream), text=text)

    async def _run(
        self,
        work: Agent[OutputT] | Workflow[OutputT],
        task: str,
        envelope: Envelope | Amount,
        options: RunOptions,
        stream: RunStream[OutputT] | None,
    ) -> Result[OutputT]:
        if not isinstance(work, Agent | Workflow):
            raise SetupError(f"A run needs a Workflow or an agent, like Agent(model), not {work!r:.60}.")
        rest: Any = dict(options)
        messages = opening_messages(task, rest.pop("history", ()), rest.pop("attachments", ()))
        if stream:
            rest["listeners"] = [*rest.get("listeners", ()), stream._receive]
        agents, envelope = [work] if isinstance(work, Agent) else work.agents, Envelope.of(envelope)
        async with self:
            settings = self._settings(envelope.cap, rest, streams_text=bool(stream and stream._text))
            run = await self._start(settings, envelope, fingerprint.of_run(agents, messages) if self.store else "")
            async with lifecycle.running(run) as root:
                if stream:
                    stream._attach(root)
                if run.is_finished:
                    result: Result[OutputT] = lifecycle.recorded_result(run, agents[-1])
                elif isinstance(work, Agent):
                    result = await _run_alone(work, root, messages, task)
                else:
                    result = await run_workflow(work, root, envelope, messages)
                lifecycle.record_result(run, result)
        if run.journal and run.journal.note:
            return replace(result, notes=[*result.notes, run.journal.note])
        return result

    async def _start(self, settings: RunSettings, envelope: Envelope, digest: str) -> RunState:
        if self.store is None:
            return RunState(settings, Account(envelope.cap))
        request = run_request(settings.id, settings.tenant, settings.feature, envelope, digest)
        admission, journal = await lifecycle.admit_run(self.store, settings, request)
        run = RunState.stored(settings, journal, admission.cap, admission.extra)
        run.end_as(run.status, is_finished=admission.finished)
        return run

    def _settings(self, cap: Pico | None, options: EnvelopeOptions, *, streams_text: bool = False) -> RunSettings:
        """From a run's options and this runtime's."""
        if unknown := options.keys() - EnvelopeOptions.__optional_keys__:
            raise SetupError(f"A run has no option {unknown.pop()!r}; it has {', '.join(RunOptions.__annotations__)}.")
        if (deadline_s := options.get("deadline_s")) is not None and not 0 < deadline_s < float("inf"):
            raise SetupError(f"deadline_s must be a number of seconds above zero, not {deadline_s}.")
        observer = _first(options.get("observer"), self._observer)
        if observer is not None and not all(
            callable(getattr(observer, name, None)) for name in ("reserving", "settled")
        ):
            raise SetupError("An observer needs two methods: reserving(reservation, run) and settled(settlement, run).")
        if observer is not None and cap is None:
            message = "An observer can't watch a run with no cap; give the run a budget."
            raise RunNotPermitted(Refusal("budget_observer_uncapped", message))
        tenant, feature, run_id = (
            None if (name := options.get(key)) is None else check_name(name, key)
            for key in ("tenant", "feature", "run_id")
        )
        listeners = [*self._listeners, *_listeners(options.get("listeners", ()))]
        guards = functions(options.get("guards", ()), "guards")
        log = find_log(self._logger, tenant=tenant, feature=feature)
        return RunSettings(
            id=run_id or f"run_{secrets.token_hex(8)}",
            tenant=tenant,
            feature=feature,
            asked_cap=cap,
            deadline=None if deadline_s is None else now() + deadline_s,
            streams_text=streams_text,
            patient=bool(options.get("patient")),
            limits=narrow(self._limits, options.get("limits")),
            routes=self._routes,
            guards=self._guards + guards,
            chains=self._chains if len(self._chains) < _MAX_CHAINS and not guards else {},
            observer=None if observer is None else _BranchObserver(observer),
            policy=_first(options.get("policy"), self._policy),
            approver=_first(options.get("approver"), self._approver),
            deps=options.get("deps"),
            listeners=[*listeners, log] if log else listeners,
            watched=bool(listeners or (log and log.verbose)),
        )


class _BranchObserver:
    """Shows the application's observer a `Branch` in place of the state behind it."""

    def __init__(self, observer: CallCostObserver) -> None:
        self._observer = observer

    def reserving(self, reservation: CallReservation, state: BranchState) -> Awaitable[None] | None:
        return self._observer.reserving(reservation, branch_of(state))

    def settled(self, settlement: CallSettlement, state: BranchState) -> Awaitable[None] | None:
        return self._observer.settled(settlement, branch_of(state))


async def _run_alone(agent: Agent[OutputT], root: BranchState, messages: list[Message], task: str) -> Result[OutputT]:
    check_models(root, agent)
    done = await run_agent(root.open(agent.name, None, role=agent.role), agent, messages, task)
    status: Status = "complete" if done.completed else "partial" if done.findings else "failed"
    if done.stop_reason == WAITING:
        status = "waiting"
    return root.run_state.result(status, done.output, done.text, done.messages, [done.message] if done.message else [])


async def _each(work: Iterable[Awaitable[None]]) -> None:
    await asyncio.gather(*work)


def _first(own: T | None, fallback: T | None) -> T | None:
    return fallback if own is None else own


def _listeners(given: Iterable[Listener]) -> tuple[Listener, ...]:
    if any(map(is_async, listeners := functions(given, "listeners"))):
        raise SetupError("A listener is a plain function; to await something for each event, use runtime.stream().")
    return listeners
