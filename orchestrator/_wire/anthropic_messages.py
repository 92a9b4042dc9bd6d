"""Anthropic's Messages API."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from earmark.agents._host import Settings
from earmark.agents._messages import Attachment, Message, Reply, ToolCall, ToolResult, ToolResults, Usage
from earmark.orchestrator._wire.api import (
    NO_TEXT,
    Api,
    ErrorInReply,
    PrefixVariant,
    StreamAssembler,
    marked_at,
    raise_if_failed,
)
from earmark.orchestrator._wire.billing_facts import LONG_WRITES, TOOL_PROMPT, WRITES, BillingFacts
from earmark.orchestrator._wire.encoding import Json, encode, json_object
from earmark.orchestrator._wire.schemas import tool_schema

_COUNTED = frozenset({"model", "system", "tools", "tool_choice", "thinking", "output_config"})
_FIELDS = _COUNTED | {
    *("cache_control", "service_tier", "speed", "inference_geo", "output_format", "context_management"),
    *("metadata", "stop_sequences", "temperature", "top_p", "top_k", "diagnostics"),
    *("user_profile_id", "workspace_id", "billing_policy", "fallback_credit_token", "server_timeout_minutes"),
}
_CLIENT_TOOLS = {"bash_": 512, "text_editor_": 1_024, "memory_": 2_048, "computer_": 8_192, "browser_": 16_384}
"""Tools that the vendor defines and the client runs, with room for their hidden definitions."""
_METERED_TOOLS = ("web_search_2025", "web_fetch_2025", "tool_search_tool_")
"""Hosted tools whose whole cost shows in the usage. Later web tools also run code, which doesn't."""
_IMAGE = 4_784
_MARKERS = {
    False: {"cache_control": {"type": "ephemeral"}},
    True: {"cache_control": {"type": "ephemeral", "ttl": "1h"}},
}
"""By whether the entry is to have the long lifetime."""
_FINISHED = frozenset({"end_turn", "tool_use", "stop_sequence", "pause_turn"})
_BROKEN_INPUTS = "broken_inputs"
"""Where an assembled body keeps streamed tool arguments that are not a JSON object, so that no tool runs on `{}`."""


class Messages(Api):
    name = sdk = "anthropic"
    sdk_client = "AsyncAnthropic"
    sdk_finds_credentials = True
    headers: ClassVar = {"anthropic-version": "2023-06-01"}
    path = "/v1/messages"
    count_path = "/v1/messages/count_tokens"
    items_key = "messages"
    limit_keys = ("max_tokens",)
    caches_on_request = True
    cache_lifetimes_s = (300, 3_600)
    call_id = re.compile(r"[\w-]{1,64}", re.ASCII)
    stop_key = "stop_sequences"

    def base_url(self, url: str) -> str:
        return url.rstrip("/").removesuffix("/v1")

    def fields(self, model: str, settings: Settings, variant: PrefixVariant) -> Json:
        fields: Json = {"model": model}
        if settings.instructions.strip():
            fields["system"] = [{"type": "text", "text": settings.instructions}]
        tools = [
            {"name": t.name, "description": t.description, "input_schema": tool_schema(t.parameters)}
            for t in settings.tools
        ]
        if tools or settings.hosted_tools:
            fields["tools"] = [*tools, *settings.hosted_tools]
            if variant.tools_off:
                fields["tool_choice"] = {"type": "none"}
        output: Json = {"format": {"type": "json_schema", "schema": settings.schema}} if settings.schema else {}
        if settings.effort == "none":
            fields["thinking"] = {"type": "disabled"}
        elif settings.effort:
            output["effort"] = "low" if settings.effort == "minimal" else settings.effort
        return fields | {"output_config": output} if output else fields

    def tool_choice(self, choice: str, settings: Settings) -> str | Json:
        return {"type": "any"} if choice == "required" else {"type": "tool", "name": choice}

    def items(self, message: Message) -> list[Json]:
        if isinstance(message, ToolResults):
            return [{"role": "user", "content": list(map(_tool_result, message.results))}]
        text: list[Json] = [{"type": "text", "text": message.text}] if message.text.strip() else []
        if isinstance(message, Reply):
            role = "assistant"
            blocks = text + list(map(_tool_use, message.tool_calls))
        else:
            role = "user"
            blocks = [*map(_file, message.attachments), *text]
        return [{"role": role, "content": blocks or NO_TEXT}]

    def with_calls(self, items: Sequence[Json], calls: Sequence[ToolCall]) -> list[Json]:
        [item], mended = items, map(_tool_use, calls)
        blocks = [block | next(mended) if block["type"] == "tool_use" else block for block in item["content"]]
        return [item | {"content": blocks}]

    def without_pending_work(self, item: Json) -> Json:
        if item["role"] != "assistant" or isinstance(blocks := item["content"], str):
            return item
        done = {block.get("tool_use_id") for block in blocks}
        kept = [block for block in blocks if not block["type"].endswith("_tool_use") or block["id"] in done]
        return item if kept == blocks else item | {"content": [*kept, {"type": "text", "text": "(interrupted)"}]}

    def container_in_use(self, body: Json) -> str | None:
        if not (container := body.get("container")):
            return None
        callers = {
            block["caller"]["type"] for block in body["content"] if block["type"] == "tool_use" and block.get("caller")
        }
        return container.get("id") if body["stop_reason"] == "pause_turn" or callers - {"direct"} else None

    def add_caching(self, fields: Json, opening: list[Json], variant: PrefixVariant) -> None:
        marker = _MARKERS[variant.long_cache]
        if variant.cache in ("marked", "all") and "system" in fields:  # so that a role's workers share one copy
            fields["system"] = marked_at(fields["system"], None, marker)
        if variant.cache == "all":
            fields |= marker

    def with_cache_point(self, item: Json, chars: int | None, *, long_cache: bool) -> Json:
        content = item["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return item | {"content": marked_at(blocks, chars, _MARKERS[long_cache])}

    def inspect(self, fields: Json, billing: BillingFacts) -> None:
        for tool in fields.get("tools") or ():
            _tool(tool, billing)
        # The ceiling of a tool that runs code covers its container, whether that is new or is named by its id.
        goes_on = billing.unmetered and isinstance(fields.get("container"), str)
        billing.allow_only(fields, _FIELDS | {"container"} if goes_on else _FIELDS)
        _marker(fields, billing)
        _blocks(fields.get("system"), billing)
        if fields.get("tools"):
            billing.allowance += TOOL_PROMPT
        _output(fields.get("output_config") or {}, billing)
        _output({"format": fields.get("output_format")}, billing)
        if thinking := fields.get("thinking"):
            billing.allowance += 128
            billing.least_output = (thinking.get("budget_tokens") or 0) + 1
        for edit in (fields.get("context_management") or {}).get("edits") or ():
            billing.server_edits_prompt = True
            if not edit["type"].startswith("clear_"):
                billing.refuse("server-side compaction", "compaction")
        tiers = {fields.get("speed"), fields.get("service_tier")} - {None, "standard", "standard_only"}
        billing.tier = "+".join(sorted(map(str, tiers))) or None
        billing.regional = fields.get("inference_geo") != "global"  # omitted means the workspace's setting

    def inspect_item(self, item: Json, model: str, billing: BillingFacts) -> None:
        billing.allow_only(item, ("role", "content", "clear_at", "output_config"), "messages.")
        billing.server_edits_prompt |= item.get("clear_at") is not None
        _output(item.get("output_config") or {}, billing)
        _blocks(item.get("content"), billing)

    def count_body(self, fields: Json, items: list[Json]) -> Json:
        counted: Json = {name: value for name, value in fields.items() if name in _COUNTED} | {"messages": items}
        if shape := fields.get("output_format"):  # the older spelling, which the count endpoint doesn't take
            counted["output_config"] = (counted.get("output_config") or {}) | {"format": shape}
        return counted

    def reply(self, body: Json) -> Reply:
        if body.get("error"):
            raise ErrorInReply(body["error"])
        blocks, broken = body["content"], body.get(_BROKEN_INPUTS) or {}
        text = "".join([block["text"] for block in blocks if block["type"] == "text"])
        calls = [
            ToolCall(block["id"], block["name"], broken.get(block["id"]) or encode(block.get("input") or {}).decode())
            for block in blocks
            if block["type"] == "tool_use"
        ]
        reply = Reply(text, tuple(calls))
        if (stop := body["stop_reason"]) not in _FINISHED:
            raise_if_failed(stop)
            reply.finish = "declined" if stop == "refusal" else "cut_off"
        elif calls or text.strip() or stop == "pause_turn":
            if stop == "pause_turn" and not calls:
                reply.finish = "paused"
            kept = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
            reply.items = [{"role": "assistant", "content": kept}] if kept else ()
        return reply

    def _usage(self, body: Json) -> Usage:
        usage = body["usage"]
        read, written = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
        if usage["input_tokens"] < 0:
            raise ValueError("A count is negative.")
        tiers = {usage.get("speed"), usage.get("service_tier")} - {None, "standard"}
        return Usage(
            usage["input_tokens"] + read + written,
            usage["output_tokens"],
            read,
            written,
            (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
            (usage.get("server_tool_use") or {}).get("web_search_requests") or 0,
            "+".join(sorted(tiers)) or None,
            usage.get("inference_geo") not in (None, "", "global", "not_available"),
        )

    def assembler(self) -> StreamAssembler:
        return _Stream()

    def error(self, code: str, message: str) -> Json:
        return {"type": "error", "error": {"type": code, "message": message}}


def _file(file: Attachment) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": file.base64}
    return {"type": "document" if file.is_pdf else "image", "source": source}


def _tool_result(result: ToolResult) -> Json:
    text = result.text or NO_TEXT
    content = [{"type": "text", "text": text}, *map(_file, result.attachments)] if result.attachments else text
    return {"type": "tool_result", "tool_use_id": result.call_id, "content": content, "is_error": result.failed}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": json_object(call.arguments) or {}}


def _marker(part: Json, billing: BillingFacts) -> None:
    if marker := part.get("cache_control"):
        billing.cache = max(billing.cache, WRITES if marker.get("ttl") in (None, "5m") else LONG_WRITES)


def _output(config: Json, billing: BillingFacts) -> None:
    billing.allow_only(config, ("effort", "format", "task_budget"), "output_config.")
    billing.ask_effort(config.get("effort"))
    if config.get("format"):
        billing.allowance += TOOL_PROMPT
        billing.schema(config["format"].get("schema"))
    if config.get("task_budget"):
        billing.allowance += 256


def _tool(tool: Json, billing: BillingFacts) -> None:
    _marker(tool, billing)
    billing.server_edits_prompt |= bool(tool.get("defer_loading"))
    kind = tool.get("type") or "custom"
    if kind == "custom":
        billing.schema(tool.get("input_schema"))
    elif hidden := next((tokens for prefix, tokens in _CLIENT_TOOLS.items() if kind.startswith(prefix)), 0):
        billing.allowance += hidden
    else:
        billing.refuse(f"the hosted tool {kind}", kind, metered=kind.startswith(_METERED_TOOLS))


def _blocks(content: Any, billing: BillingFacts) -> None:
    for block in () if content is None or isinstance(content, str) else content:
        _marker(block, billing)
        match kind := block["type"]:
            case "text" | "tool_removal":
                pass
            case "tool_use":
                billing.allowance += 32 + 16 * len(block["input"])  # each argument is rendered as an element
            case "tool_result":
                _blocks(block.get("content"), billing)
            case "image":
                billing.media(block["source"].get("data"), _IMAGE)
            case "document" if block["source"]["type"] == "text" and not block.get("citations"):
                billing.allowance += 128
            case "document" | "search_result":
                billing.opaque = True
                if isinstance(source := block["source"], dict):
                    billing.media(source.get("data") if source["type"] == "base64" else None, None)
                    _blocks(source.get("content"), billing)
                _blocks(block.get("content"), billing)
            case "thinking" | "redacted_thinking":
                billing.sealed += (block.get("signature") or block.get("data") or "",)
            case "tool_reference":
                billing.tool_loads += 1
            case "tool_addition" if block["tool"]["type"] == "tool_reference":
                billing.tool_loads += 1
            case "tool_addition":
                billing.allowance += TOOL_PROMPT
                _tool(block["tool"].get("definition", block["tool"]), billing)
            case _ if kind.endswith(("_tool_use", "_tool_result")):  # a hosted tool's earlier work, partly encrypted
                billing.earlier_items += (block.get("tool_use_id") or block.get("id") or "",)
            case _:
                billing.refuse_unknown("content of type", kind)


class _Stream(StreamAssembler):
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}
        self._totals_came = False

    def feed(self, event: Json) -> str:
        match event["type"]:
            case "message_start":
                self._message = event["message"]
            case "content_block_start":
                self._blocks[event["index"]] = (event["content_block"], {})
            case "content_block_delta":
                return self._extend(*self._blocks[event["index"]], event["delta"])
            case "message_delta":
                self._message |= event["delta"]
                # Counts are running totals, so they replace the earlier ones. A null replaces nothing.
                totals = {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
                self._message["usage"] = (self._message.get("usage") or {}) | totals
                self._totals_came = "output_tokens" in totals
            case "message_stop":
                self.done = True
            case "error":
                raise ErrorInReply(event["error"])
        return ""

    def opening(self) -> Json | None:
        return self._message or None

    def _extend(self, block: Json, pieces: dict[str, list[str]], delta: Json) -> str:
        if "citation" in delta:
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        for name in ("text", "thinking", "signature", "partial_json"):
            if name in delta:
                pieces.setdefault(name, []).append(delta[name])
        self.thinking = delta.get("thinking", "")
        text: str = delta.get("text", "")
        return text

    def body(self) -> Json:
        for block, pieces in self._blocks.values():
            if arguments := "".join(pieces.pop("partial_json", ())):
                if (parsed := json_object(arguments)) is None:
                    self._message.setdefault(_BROKEN_INPUTS, {})[block["id"]] = arguments
                block["input"] = parsed or {}
            block.update({name: (block.get(name) or "") + "".join(parts) for name, parts in pieces.items()})
        usage = self._message["usage"] if self._totals_came else None
        return self._message | {"content": [block for block, _ in self._blocks.values()], "usage": usage}
