"""What all the branches of one run share."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from earmark.agents.approval import Approval, Approver
from earmark.agents.callbacks import FAULTS
from earmark.agents.events import Event
from earmark.agents.result import AgentResult
from earmark.guards import Chain, Guard, Limits, Refusal
from earmark.guards.limits import Named, named
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.ledger import Account, Row
from earmark.orchestrator.ledger.rows import call_prefix
from earmark.orchestrator.policy import Policy, Shortfall
from earmark.orchestrator.providers.routes import Routes
from earmark.orchestrator.runtime.log import logger
from earmark.orchestrator.runtime.observer import CallCostObserver
from earmark.orchestrator.runtime.resume.journal import Journal
from earmark.orchestrator.runtime.resume.recovery import Recovery
from earmark.orchestrator.runtime.state.margin import Margin
from earmark.orchestrator.store.journal import Entry
from earmark.orchestrator.wire.client_requests import UsageCache

Listener: TypeAlias = Callable[[Event], object]


class Books(Protocol):
    """Where holds are made durable."""

    async def hold(self, row: Row) -> Refusal | None: ...

    def settle(self, row: Row, entries: Sequence[Entry]) -> None: ...


@dataclass(eq=False, kw_only=True)
class RunState:
    id: str
    tenant: str | None
    feature: str | None
    account: Account
    limits: Limits
    routes: Routes
    guards: tuple[Guard, ...] = ()
    observer: CallCostObserver | None = None
    policy: Policy | None = None
    approver: Approver | None = None
    deps: Any = None
    listeners: list[Listener]
    watched: bool
    """Whether routine events are wanted. Refusals and breaches are told in any case."""
    streams_text: bool = False
    chains: dict[Named, Chain] = field(default_factory=dict)
    books: Books | None = None
    journal: Journal | None = None
    recovery: Recovery | None = None
    status: str = "closed"
    is_finished: bool = False
    ran_out: set[str] = field(default_factory=set)
    """The roles that were short of money."""
    waiting: list[Approval | Shortfall] = field(default_factory=list)
    retries: int = 0
    rows: list[Row] = field(default_factory=list)
    results: dict[str, AgentResult[Any] | None] = field(default_factory=dict)
    """By path, in the order that the branches were opened."""
    namesakes: dict[str, int] = field(default_factory=dict)
    """How many branches have asked for each path."""
    margins: dict[str, Margin] = field(default_factory=dict)
    memory: UsageCache = field(default_factory=UsageCache)
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __post_init__(self) -> None:
        self.call_prefix = call_prefix()
        self.whole_cap = self.account.cap

    def chain(self, limits: Limits) -> Chain:
        if (chain := self.chains.get(key := named(limits))) is None:
            chain = self.chains[key] = Chain(limits, self.guards)
        return chain

    @property
    def fixed_cap(self) -> Pico | None:
        """The cap to tell a gateway, which never lets one rise: none if a policy could still top it up."""
        return None if self.policy else self.whole_cap

    def new_call_id(self) -> str:
        return f"{self.call_prefix}{len(self.rows) + 1}"

    def learn_from(self, row: Row) -> None:
        """Widen the bounds of a model that has passed one."""
        if row.charge > row.hold or (row.usage and row.usage.input_tokens > row.input_bound and not row.declared):
            self.margins[row.model] = self.margins.get(row.model, Margin()).covering(row)

    def tell(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except FAULTS as error:  # a display must never cost a settlement
                logger.error("An event listener raised %s in run %s.", type(error).__name__, self.id)
