"""What scoped clients and the gateway share: the limits and the errors of a request that another program wrote."""

from earmark.agents.agent import DEFAULT_TOKENS
from earmark.agents.errors import Stopped
from earmark.agents.prepared import USEFUL_TOKENS
from earmark.orchestrator.providers import gateway_headers
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.streaming import encode_event
from earmark.orchestrator.providers.transport import StreamChunk
from earmark.orchestrator.wire.api import Api
from earmark.orchestrator.wire.client_requests import ClientRequest
from earmark.orchestrator.wire.encoding import Json, encode

BETA_HEADERS = ("anthropic-beta", "openai-beta")
_NO_ANSWER = {"provider_timeout": 504, "provider_unreachable": 503}


def output_limits(parsed: ClientRequest) -> tuple[int, int]:
    """The limit that it named, or the usual one, and the floor to which that may be lowered."""
    limit = DEFAULT_TOKENS if parsed.limit is None else parsed.limit
    return limit, min(limit, USEFUL_TOKENS)


def as_error(api: Api, stop: Stopped, status: int) -> tuple[int, dict[str, str], Json]:
    """A provider's error keeps its status. A refusal has `status`, and tells the SDK not to try again."""
    body = api.error(stop.reason, str(stop))
    headers = {gateway_headers.REASON: stop.reason, "x-should-retry": "false"}
    if isinstance(stop, CallFailed):
        status = stop.status or _NO_ANSWER.get(stop.reason, 502)
        body["error"] |= stop.error
        headers["x-should-retry"] = str(stop.retryable).lower()
        if stop.retry_after_s is not None:
            headers["retry-after-ms"] = str(round(min(stop.retry_after_s, 86_400) * 1000))
    return status, headers, body


def error_frame(api: Api, stop: Stopped) -> bytes:
    return encode_event(StreamChunk("", "error", encode(api.error(stop.reason, str(stop))).decode()))
