"""What `earmark.orchestrator` exports."""

from earmark.agents.errors import InvalidOutput, ReplyRefused, RunNotPermitted, SetupError, Stopped
from earmark.guards.amounts import Amount
from earmark.orchestrator.budget.envelope import Envelope
from earmark.orchestrator.budget.prices import Price, Rates
from earmark.orchestrator.funding import FundingPolicy
from earmark.orchestrator.ledger import CallReservation, CallSettlement
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.provider import Provider
from earmark.orchestrator.providers.throttle import RateLimit
from earmark.orchestrator.providers.transport import ChunkSink, InProcessModel, ModelRequest, ModelResponse, StreamChunk
from earmark.orchestrator.runtime.branch import Branch
from earmark.orchestrator.runtime.direct_calls import CallOptions
from earmark.orchestrator.runtime.embedding import Embeddings
from earmark.orchestrator.runtime.handle import RunHandle
from earmark.orchestrator.runtime.observer import CallCostObserver, CallRefused, ObserverError
from earmark.orchestrator.runtime.options import EnvelopeOptions, RunOptions, WorkOptions
from earmark.orchestrator.runtime.reply_stream import ReplyStream
from earmark.orchestrator.runtime.result import Result, Status, Unfunded
from earmark.orchestrator.runtime.run_stream import RunStream
from earmark.orchestrator.runtime.runtime import Runtime
from earmark.orchestrator.runtime.state.settings import Listener
from earmark.orchestrator.runtime.workflow import Workflow
from earmark.orchestrator.store.credits import Credit
from earmark.orchestrator.store.database import StoreError, StoreUnavailable
from earmark.orchestrator.store.periods import Period
from earmark.orchestrator.store.store import Store, TenantSettings
from earmark.orchestrator.store.tenants import Tenant, TenantLimits

__all__ = [
    "Amount",
    "Branch",
    "CallCostObserver",
    "CallFailed",
    "CallOptions",
    "CallRefused",
    "CallReservation",
    "CallSettlement",
    "ChunkSink",
    "Credit",
    "Embeddings",
    "Envelope",
    "EnvelopeOptions",
    "FundingPolicy",
    "InProcessModel",
    "InvalidOutput",
    "Listener",
    "ModelRequest",
    "ModelResponse",
    "ObserverError",
    "Period",
    "Price",
    "Provider",
    "RateLimit",
    "Rates",
    "ReplyRefused",
    "ReplyStream",
    "Result",
    "RunHandle",
    "RunNotPermitted",
    "RunOptions",
    "RunStream",
    "Runtime",
    "SetupError",
    "Status",
    "Stopped",
    "Store",
    "StoreError",
    "StoreUnavailable",
    "StreamChunk",
    "Tenant",
    "TenantLimits",
    "TenantSettings",
    "Unfunded",
    "WorkOptions",
    "Workflow",
]
