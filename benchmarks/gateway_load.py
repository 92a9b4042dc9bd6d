"""The two ends of the gateway benchmark: a load generator and, when this file is run, a mock provider.

Both use bare sockets, because they share the machine with the proxy that is being measured.
"""

import asyncio
import json
import re
import secrets
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import cache
from itertools import count, repeat
from typing import Any, NamedTuple

import psutil
import uvloop

MODEL = "gpt-6.1-sol"
OUTPUT_TOKENS = 12
CONVERSATION_BYTES = (550_000, 650_000)
STREAM_EVENTS, TICK_S = 30, 0.5

_MOST_REQUESTS = 1_000_000
_PATIENCE_S = 120
_LENGTH = re.compile(rb"content-length: *(\d+)", re.I)
_INPUT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d+)')
_MESSAGES = [
    {"role": "system", "content": "You answer questions about heat pumps, briefly and with figures. " * 12},
    {"role": "user", "content": "How efficient is an air-source heat pump when it is freezing outside? " * 4},
]
_CODE = (
    'def total(rows):\n    """Add up the rows that aren\'t void."""\n    return sum(row["amount"] for row in rows)\n\n'
)
_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{n}", "description": "Works on a file. " * 40, "parameters": _PARAMETERS},
    }
    for n in range(16)
]


@dataclass
class Target:
    port: int
    key: str
    process: psutil.Process
    answered: int = 0
    input_tokens: int = 0

    def request(self, number: int, body: bytes) -> bytes:
        return (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {self.key}\r\n"
            f"X-Earmark-Run: run-{number // 8}\r\nX-Earmark-Agent: worker-{number % 8}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        ).encode() + body

    def note(self, reply: bytes) -> None:
        self.answered += 1
        self.input_tokens += int(_INPUT_TOKENS.search(reply)[1])


def _body(messages: list[dict[str, Any]], **fields: Any) -> bytes:
    return json.dumps({"model": MODEL, "max_completion_tokens": 256, **fields, "messages": messages}).encode()


def short_requests() -> Iterator[bytes]:
    return repeat(_body(_MESSAGES))


@cache
def _turn(number: int) -> bytes:
    """A tool call and its result, of 3 KB."""
    function = {"name": "tool_0", "arguments": json.dumps({"path": f"src/module_{number}.py"})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    asked = {"role": "assistant", "content": "I will read the next file.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": f"# Module {number}\n{_CODE * 24}"}
    return f", {json.dumps(asked)}, {json.dumps(result)}".encode()


def coding_conversations() -> Iterator[bytes]:
    """Each request adds a turn to the last. At the full size, a conversation that no proxy has seen takes over."""
    least, most = CONVERSATION_BYTES
    while True:
        instructions = {"role": "system", "content": "You are a careful programmer. " * 400}
        task = {"role": "user", "content": f"Fix bug {secrets.token_hex(8)}."}
        opened, turns = bytearray(_body([instructions, task], tools=_TOOLS).removesuffix(b"]}")), map(_turn, count())
        while len(opened) < most:
            opened += next(turns)
            if len(opened) >= least:
                yield b"%b]}" % opened


Traffic = Callable[[], Iterator[bytes]]
"""The bodies that one connection sends."""


class Streamed(NamedTuple):
    is_whole: bool
    longest_gap_s: float


async def _message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    length = _LENGTH.search(head)
    return head, await reader.readexactly(int(length[1])) if length else b""


async def hammer(target: Target, traffic: Traffic, connections: int, seconds: float) -> list[float]:
    """The time of each request. Each connection sends its next as soon as it has an answer."""
    taken: list[float] = []
    deadline = time.perf_counter() + seconds

    async def keep_asking(number: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", target.port)
        with closing(writer):
            for sent in traffic():
                if (started := time.perf_counter()) >= deadline or len(taken) >= _MOST_REQUESTS:
                    return
                writer.write(target.request(number, sent))
                head, body = await _message(reader)
                taken.append(time.perf_counter() - started)
                if not (head.startswith(b"HTTP/1.1 200") and b"About 250%" in body):
                    raise RuntimeError(f"A request failed: {head + body!r:.1000}")
                target.note(body)

    async with asyncio.timeout(seconds + _PATIENCE_S):
        await asyncio.gather(*map(keep_asking, range(connections)))
    return taken


@asynccontextmanager
async def open_streams(target: Target, streams: int) -> AsyncIterator[list[Streamed]]:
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
        target.note(received)
        outcomes.append(Streamed(received.count(b"tick") == STREAM_EVENTS and b"[DONE]" in received, longest_gap_s))

    async with asyncio.timeout(_PATIENCE_S), asyncio.TaskGroup() as readers:
        for number in range(streams):
            readers.create_task(
                read(target.request(number, _body(_MESSAGES, stream=True, stream_options={"include_usage": True})))
            )
        for _ in range(streams):
            await begun.acquire()
        yield outcomes


def _completion(kind: str, *choices: dict[str, Any], **rest: Any) -> bytes:
    numbered = [{"index": 0, **choice} for choice in choices]
    return json.dumps({"id": "c1", "object": kind, "created": 1, "model": MODEL, "choices": numbered, **rest}).encode()


def _chunk(*events: bytes) -> bytes:
    data = b"".join(b"data: %b\n\n" % event for event in events)
    return b"%x\r\n%b\r\n" % (len(data), data)


_SAID = {"message": {"role": "assistant", "content": "About 250%, at zero degrees."}, "finish_reason": "stop"}
_OPENING = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_TICK = _chunk(_completion("chat.completion.chunk", {"delta": {"content": "tick"}, "finish_reason": None}))
_FINISH = _completion("chat.completion.chunk", {"delta": {}, "finish_reason": "stop"})


def _usage(kilobytes: int) -> dict[str, int]:
    tokens = 250 * (kilobytes + 1)
    return {"prompt_tokens": tokens, "completion_tokens": OUTPUT_TOKENS, "total_tokens": tokens + OUTPUT_TOKENS}


@cache
def _reply(kilobytes: int) -> bytes:
    body = _completion("chat.completion", _SAID, usage=_usage(kilobytes))
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


_ENDING = _chunk(_FINISH, _completion("chat.completion.chunk", usage=_usage(0)), b"[DONE]") + _chunk()


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            _, body = await _message(reader)
            if len(body) >= CONVERSATION_BYTES[0] // 2 or b'"stream":true' not in body:
                writer.write(_reply(len(body) // 1000))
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
