"""The tools of an MCP server, over stdio or streamable HTTP."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from os import PathLike, fspath
from typing import Any, Self, Unpack
from urllib.parse import urlsplit

import anyio
from typing_extensions import TypedDict

from earmark.agents.context import Context
from earmark.agents.errors import SetupError
from earmark.agents.shield import to_completion
from earmark.agents.text import as_text, clip
from earmark.agents.tools import Tool, ToolOptions
from earmark.guards import Progress

try:
    from mcp import Client, StdioServerParameters, stdio_client, types
    from mcp.client import Transport
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared._httpx_utils import create_mcp_http_client
except ImportError as error:
    raise ImportError("MCP tools need the mcp package; install it with `pip install 'earmark[mcp]'`.") from error

__all__ = ["MCPServer", "MCPToolError", "ServerOptions"]

_MAX_NAME_CHARS = 64
_MIN_SECRET_CHARS = 4


class MCPToolError(Exception):
    """The server reported a failure, or gave no answer. The model reads this as the tool's result."""


class ServerOptions(TypedDict, total=False):
    """Tools are named here as the server names them."""

    prefix: str
    """Put before each name, so that two servers can serve one agent."""
    only: Collection[str]
    """The tools to offer; by default all."""
    defaults: ToolOptions
    """For every tool."""
    options: Mapping[str, ToolOptions]
    """For single tools, over the defaults."""
    start_timeout_s: float
    """The longest that connecting and listing may take; by default 30."""


class MCPServer:
    """Make one with `stdio` or `http`. Inside `async with`, any number of agents and runs can share its `tools`."""

    def __init__(
        self, label: str, transport: Callable[[], Transport], options: ServerOptions, secrets: Iterable[str] = ()
    ) -> None:
        _check_keys(options, ServerOptions.__annotations__, "An MCP server has no option")
        for given in (options.get("defaults", {}), *options.get("options", {}).values()):
            _check_keys(given, ToolOptions.__annotations__, "A tool has no option")
        if isinstance(options.get("only"), str):
            raise SetupError("only must be a list of tool names, even for one.")
        self._label, self._transport, self._options = label, transport, options
        self._secrets = sorted((each for each in secrets if len(each) >= _MIN_SECRET_CHARS), key=len, reverse=True)
        self._tools: tuple[Tool, ...] | None = None
        self._client: Client | None = None
        self._session: tuple[asyncio.Task[None], anyio.CancelScope] | None = None

    @classmethod
    def stdio(
        cls,
        command: str | PathLike[str],
        *args: str | PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | PathLike[str] | None = None,
        **options: Unpack[ServerOptions],
    ) -> Self:
        """A child process. It gets `env` and a few variables such as PATH and HOME, and so none of our keys."""
        if not all(isinstance(value, str) for value in (env or {}).values()):
            raise SetupError("Each value of env must be text.")
        parameters = StdioServerParameters(
            command=fspath(command),
            args=[fspath(arg) for arg in args],
            env=dict(env or {}),
            cwd=None if cwd is None else fspath(cwd),
        )
        # A notebook's sys.stderr is not a file that a child can write to.
        return cls(parameters.command, lambda: stdio_client(parameters, sys.__stderr__ or sys.stderr), options)

    @classmethod
    def http(cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Unpack[ServerOptions]) -> Self:
        """A streamable HTTP endpoint. Messages name only its host, since the rest of a URL may be a key."""
        parts, sent = urlsplit(url), dict(headers or {})
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise SetupError("An MCP server's URL must start with http:// or https://, like http://127.0.0.1:8000/mcp.")
        for name, value in sent.items():
            if not (isinstance(value, str) and value.isascii() and value.isprintable()):
                raise SetupError(f"The header {name} must be one line of ASCII text.")
        secrets = [*sent.values(), *(value.partition(" ")[2] for value in sent.values())]  # the token of `Bearer ...`
        return cls(parts.netloc.rpartition("@")[2], partial(_over_http, url, sent), options, secrets)

    def __repr__(self) -> str:
        return f"<MCPServer {self._label}>"

    @property
    def tools(self) -> tuple[Tool, ...]:
        """As the server listed them when it started."""
        if self._tools is None:
            raise SetupError(f"The MCP server {self._label} has not started; read its tools inside `async with`.")
        return self._tools

    async def __aenter__(self) -> Self:
        if self._session:
            raise SetupError(f"The MCP server {self._label} is already running; share it inside one `async with`.")
        listing: asyncio.Future[dict[str, types.Tool] | str] = asyncio.get_running_loop().create_future()
        life, timeout_s = anyio.CancelScope(), self._options.get("start_timeout_s", 30)
        self._session = asyncio.create_task(self._stay_connected(life, listing)), life
        try:
            await asyncio.wait([listing], timeout=timeout_s)
            listed = listing.result() if listing.done() else f"no answer within start_timeout_s, {timeout_s:g} seconds"
            if isinstance(listed, str):
                raise SetupError(f"The MCP server {self._label} did not start: {listed}.")
            self._tools = self._offer(listed)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        """Wait until the child has gone, however often the caller is cancelled meanwhile."""
        assert self._session
        (task, life), self._client, self._session = self._session, None, None
        life.cancel()  # task.cancel() would cut short the library's shutdown, and leave the child running
        await to_completion(asyncio.wait([task]))

    async def _stay_connected(
        self, life: anyio.CancelScope, listing: asyncio.Future[dict[str, types.Tool] | str]
    ) -> None:
        """Run as a task of its own, because a transport that fails cancels the task that opened it."""
        problem = "the connection closed"
        try:
            with life:
                async with Client(self._transport(), cache=None, validate_tool_results=False) as client:
                    listing.set_result(await _list(client))
                    self._client = client
                    await anyio.sleep_forever()
        except Exception as error:
            problem = self._describe(error)
        finally:
            self._client = None
            if not listing.done():
                listing.set_result(problem)

    def _offer(self, listed: Mapping[str, types.Tool]) -> tuple[Tool, ...]:
        only, options = self._options.get("only", listed), self._options.get("options", {})
        _check_keys([*only, *options], listed, f"The MCP server {self._label} has no tool")
        tools = []
        for name, legal in _legal_names([name for name in listed if name in only], self._options.get("prefix", "")):
            spec = listed[name]
            fields: ToolOptions = {"name": legal, "description": spec.description or spec.title or ""}
            if (hints := spec.annotations) and hints.destructive_hint and not hints.read_only_hint:
                fields["approval"] = True
            fields.update(self._options.get("defaults", {}))
            fields.update(options.get(name, {}))
            parameters = {"type": "object", "properties": {}, **spec.input_schema}  # OpenAI needs both keys
            tools.append(Tool(parameters=parameters, run=partial(self._call, name), **fields))
        return tuple(tools)

    async def _call(self, name: str, arguments: dict[str, Any], context: Context[Any]) -> str:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            done = f"{progress:g}" if total is None else f"{progress:g}/{total:g}"
            context.report(Progress.NONE, f"{done} {message or ''}".strip())  # a busy server can still be in a loop

        if self._client is None:
            raise MCPToolError(f"The MCP server {self._label} is not connected.")
        try:
            result = await self._client.call_tool(name, arguments, progress_callback=report)
        except Exception as error:
            problem = f"The call to the MCP server {self._label} failed: {self._describe(error)}."
        else:
            if not result.is_error:
                return _text(result)
            problem = self._scrub(_text(result)) or "The server gave no reason."
        raise MCPToolError(problem)  # outside the handler, so that it has no link to a request and its headers

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return clip(self._scrub(str(error)), 1_000).rstrip(".") or type(error).__name__

    def _scrub(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text


@asynccontextmanager
async def _over_http(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    status = 0

    async def note(response: Any) -> None:
        nonlocal status
        status = response.status_code

    try:
        async with create_mcp_http_client(headers) as http:
            http.timeout = None  # starting and each tool have their own limits
            http.event_hooks["response"].append(note)
            async with streamable_http_client(url, http_client=http, keep_open_on_network_error=True) as streams:
                yield streams
    except Exception as error:
        if status in (401, 403):  # the library's own message leaves the status out
            raise ConnectionError(f"it answered {status}; check the headers") from error
        raise


async def _list(client: Client) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor: str | None = None
    asked = set()
    while cursor not in asked:  # ends at None, and at a cursor that comes round again
        asked.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        cursor = page.next_cursor
    return tools


def _legal_names(names: list[str], prefix: str) -> list[tuple[str, str]]:
    """Pair each name with one that providers accept. A name that is legal already is never the one to change."""
    wanted = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name)[:_MAX_NAME_CHARS] or "_" for name in names}
    given: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (not wanted[name].endswith(name), name)):
        legal, number = wanted[name], 1
        while legal in given or (number > 1 and legal in wanted.values()):
            number += 1
            legal = f"{wanted[name][: _MAX_NAME_CHARS - len(str(number)) - 1]}_{number}"
        given[legal], wanted[name] = name, legal
    return list(wanted.items())


def _text(result: types.CallToolResult) -> str:
    """Structured content is left out when there is text, which by the protocol repeats it."""
    parts = [_part(block) for block in result.content]
    if result.structured_content is not None and not any(each.type == "text" and each.text for each in result.content):
        parts.append(as_text(result.structured_content))
    return "\n".join(filter(None, parts))


def _part(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
            return f"[resource {uri}]\n{text}"
        case types.EmbeddedResource():
            return f"[binary resource {block.resource.uri}, not shown]"
        case types.ResourceLink():
            return f"[link to {block.name}: {block.uri}]"
        case _:
            return f"[{block.mime_type} content, not shown]"


def _check_keys(given: Iterable[str], known: Collection[str], complaint: str) -> None:
    for name in given:
        if name not in known:
            raise SetupError(f"{complaint} {name!r}; it has {clip(', '.join(known), 1_000) or 'none'}.")
