"""What carries a request to a model."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from earmark.orchestrator.budget.prices import Price
from earmark.orchestrator.wire.encoding import Json
from earmark.orchestrator.wire.request import Request


class StreamChunk(NamedTuple):
    """One server-sent event, and the text that it adds to the answer."""

    text: str
    event: str = "message"
    data: str = ""


ChunkSink: TypeAlias = Callable[[StreamChunk], Awaitable[None]]


class ModelResponse(NamedTuple):
    body: Json
    tail: Sequence[StreamChunk] = ()
    """A stream's last events. They are kept back until it is settled, because a reader may leave on seeing them."""


class Sender(Protocol):
    async def send(self, request: Request, limit: int, sink: ChunkSink | None) -> ModelResponse:
        """Send once, streamed if there is a sink. Raises `CallFailed`."""


class Transport(Sender, Protocol):
    @property
    def can_count(self) -> bool: ...

    async def count(self, request: Request) -> int | None:
        """The provider's count of the input, or None if it won't say."""


class Remote(Transport, Protocol):
    host: str
    is_gateway: bool


class Remotes(Protocol):
    def transport(self, vendor: str, *names: str) -> Remote:
        """For the first of `names` that has a connection of its own, or else for the vendor."""

    def close(self) -> Awaitable[None]: ...


@runtime_checkable
class InProcessModel(Transport, Protocol):
    """A model object. It is sent Chat Completions requests, and names its own price."""

    @property
    def name(self) -> str: ...
    @property
    def price(self) -> Price: ...
