"""Requests sent through an official SDK client, which brings the credentials, headers and connection pool."""

import asyncio
from types import ModuleType
from typing import Any

import httpx2

from earmark.orchestrator.providers.failures import CallFailed, error_in, rejected, reported, scrubbed
from earmark.orchestrator.providers.gateway_headers import KEY_PREFIX
from earmark.orchestrator.providers.streaming import CONNECTION_ERRORS, lost, read_stream
from earmark.orchestrator.providers.transport import ChunkSink, ModelResponse
from earmark.orchestrator.wire.api import SHAPE_ERRORS, ErrorInReply
from earmark.orchestrator.wire.encoding import decode, encode
from earmark.orchestrator.wire.request import Request

COUNT_TIMEOUT_S = 30
NO_COUNT_ENDPOINT = (404, 405, 501)
_TIMEOUT = httpx2.Timeout(None, connect=10)
"""The attempt has its own deadline. Only connecting is timed here, since failing then proves that nothing was sent."""


class SdkTransport:
    """Posts bodies that are already encoded: what is sent is exactly what was priced, and no history is reread."""

    def __init__(self, sdk: ModuleType, client: Any) -> None:
        self._sdk, self._client = sdk, client.with_options(max_retries=0)
        self.host: str = client.base_url.host
        self.can_count = True
        self.is_gateway = any(key.startswith(KEY_PREFIX) for key in self._keys)

    async def send(self, request: Request, limit: int, sink: ChunkSink | None) -> ModelResponse:
        prefix = request.prefix
        path = f"{prefix.api.path}?beta=true" if prefix.headers else prefix.api.path
        try:
            response = await self._post(
                path, prefix.headers | request.labels, request.body(limit, stream=bool(sink)), stream=bool(sink)
            )
            if sink is None:
                return self._without_keys(ModelResponse(decode(response.content)))
            return self._without_keys(await read_stream(response, prefix.api.assembler(), sink))
        except self._sdk.APIStatusError as error:
            failure = rejected(self.host, error.status_code, error_in(error.body), error.response.headers, self._keys)
        except ErrorInReply as said:
            failure = reported(f"{self.host} broke off its reply", said.error, self._keys)
        except (self._sdk.APIError, *CONNECTION_ERRORS) as error:
            failure = lost(self.host, error)
        except SHAPE_ERRORS:
            failure = CallFailed("provider_error", f"{self.host} sent something that is not a {prefix.api.path} reply.")
        raise failure  # outside the handler, so that it has no link to the SDK's error, whose request holds the key

    def _without_keys(self, answer: ModelResponse) -> ModelResponse:
        if error := answer.body.get("error"):
            answer.body["error"] = decode(scrubbed(encode(error).decode(), self._keys).encode())
        return answer

    async def count(self, request: Request) -> int | None:
        prefix = request.prefix
        try:
            async with asyncio.timeout(COUNT_TIMEOUT_S):
                response = await self._post(prefix.api.count_path, prefix.headers, request.count_body(), stream=False)
            tokens = decode(response.content)["input_tokens"]
        except (self._sdk.APIError, CallFailed, *CONNECTION_ERRORS, *SHAPE_ERRORS) as error:
            if getattr(error, "status_code", None) in NO_COUNT_ENDPOINT:
                self.can_count = False
            return None
        return tokens if type(tokens) is int and tokens > 0 else None

    async def _post(self, path: str, headers: dict[str, str], body: bytes, *, stream: bool) -> httpx2.Response:
        options = {"headers": headers, "timeout": _TIMEOUT, "follow_redirects": False}
        try:
            response: httpx2.Response = await self._client.post(
                path, cast_to=httpx2.Response, content=body, stream=stream, options=options
            )
        except (TypeError, ValueError):  # the SDK wraps whatever goes wrong once it has begun to send
            message = f"The client for {self.host} could not make the request; check that it has a valid key."
        else:
            return response
        raise CallFailed("provider_rejected", message, billed=False, retryable=False)

    @property
    def _keys(self) -> list[str]:
        keys = (getattr(self._client, name, None) for name in ("api_key", "auth_token"))
        return [key for key in keys if isinstance(key, str) and len(key) > 5]
