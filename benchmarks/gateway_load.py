"""The two ends of the gateway benchmark: a load generator and, when this file is run, a mock provider.

Both use bare sockets, because they share the machine with the proxy that is being measured.
"""

import asyncio
import json
import re
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import uvloop

MODEL = "gpt-6.1-sol"
TOKENS = (260, 12)
STREAM_EVENTS, TICK_S = 30, 0.5

_MOST_REQUESTS = 1_000_000
_PATIENCE_S = 120
_LENGTH = re.compile(rb"content-length: *(\d+)", re.I)
_USAGE = {"prompt_tokens": TOKENS[0], "completion_tokens": TOKENS[1], "total_tokens": sum(TOKENS)}
_MESSAGES = [
    {"role": "system", "content": "You answer questions about heat pumps, briefly and with figures. " * 12},
    {"role": "user", "content": "How efficient is an air-source heat pump when it is freezing outside? " * 4},
]


@dataclass
class Target:
    port: int
    key: str
    process: psutil.Process
    answered: int = 0

    def request(self, number: int, **fields: Any) -> bytes:
        body = json.dumps({"model": MODEL, "messages": _MESSAGES, "max_completion_tokens": 256, **fields})
        return (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {self.key}\r\n"
            f"X-Earmark-Run: run-{number // 8}\r\nX-Earmark-Agent: worker-{number % 8}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()


class Streamed(NamedTuple):
    is_whole: bool
    longest_gap_s: float


async def _message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    length = _LENGTH.search(head)
    return head, await reader.readexactly(int(length[1])) if length else b""


async def hammer(target: Target, connections: int, seconds: float) -> list[float]:
    """The time of each request. Each connection sends its next as soon as it has an answer."""
    taken: list[float] = []
    deadline = time.perf_counter() + seconds

    async def keep_asking(request: bytes) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", target.port)
        with closing(writer):
            while (started := time.perf_counter()) < deadline and len(taken) < _MOST_REQUESTS:
                writer.write(request)
                head, body = await _message(reader)
                taken.append(time.perf_counter() - started)
                if not (head.startswith(b"HTTP/1.1 200") and b"About 250%" in body):
                    raise RuntimeError(f"A request failed: {head + body!r:.1000}")

    async with asyncio.timeout(seconds + _PATIENCE_S):
        await asyncio.gather(*(keep_asking(target.request(number)) for number in range(connections)))
    target.answered += len(taken)
    return taken


@asynccontextmanager
async def open_streams(target: Target, count: int) -> AsyncIterator[list[Streamed]]:
    """Entered once all have begun, and left once all have ended. Each adds its outcome to the list."""
    outcomes: list[Streamed] = []
    begun = asyncio.Semaphore(0)

    async def read(request: bytes) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", target.port)
        with closing(writer):
            writer.write(request)
            _, received = await _message(reader)
            begun.release()
            longest_gap_s, last = 0.0, time.perf_counter()
            while b"[DONE]" not in received and (more := await reader.read(2**16)):
                longest_gap_s, last = max(longest_gap_s, time.perf_counter() - last), time.perf_counter()
                received += more
        outcomes.append(Streamed(received.count(b"tick") == STREAM_EVENTS and b"[DONE]" in received, longest_gap_s))

    async with asyncio.timeout(_PATIENCE_S), asyncio.TaskGroup() as readers:
        for number in range(count):
            readers.create_task(read(target.request(number, stream=True)))
        for _ in range(count):
            await begun.acquire()
        yield outcomes
    target.answered += count


def _completion(kind: str, *choices: dict[str, Any], **rest: Any) -> bytes:
    numbered = [{"index": 0, **choice} for choice in choices]
    return json.dumps({"id": "c1", "object": kind, "created": 1, "model": MODEL, "choices": numbered, **rest}).encode()


def _chunk(*events: bytes) -> bytes:
    data = b"".join(b"data: %b\n\n" % event for event in events)
    return b"%x\r\n%b\r\n" % (len(data), data)


_SAID = {"message": {"role": "assistant", "content": "About 250%, at zero degrees."}, "finish_reason": "stop"}
_BODY = _completion("chat.completion", _SAID, usage=_USAGE)
_REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
_OPENING = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_TICK = _chunk(_completion("chat.completion.chunk", {"delta": {"content": "tick"}, "finish_reason": None}))
_FINISH = _completion("chat.completion.chunk", {"delta": {}, "finish_reason": "stop"})
_ENDING = _chunk(_FINISH, _completion("chat.completion.chunk", usage=_USAGE), b"[DONE]") + _chunk()


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            _, body = await _message(reader)
            if b'"stream":true' not in body:
                writer.write(_REPLY)
                continue
            writer.write(_OPENING)
            for _ in range(STREAM_EVENTS):
                writer.write(_TICK)
                await asyncio.sleep(TICK_S)
            writer.write(_ENDING)


async def _mock(port: int) -> None:
    await (await asyncio.start_server(_answer, "127.0.0.1", port, backlog=4_096)).serve_forever()


if __name__ == "__main__":
    uvloop.run(_mock(int(sys.argv[-1])))
