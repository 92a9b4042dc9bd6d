"""OpenAI's Chat Completions API, which most other servers also speak."""

from earmark.agents.host import Settings
from earmark.agents.messages import Message, Reply, ToolResults, Usage
from earmark.orchestrator.wire import openai_common
from earmark.orchestrator.wire.api import NO_TEXT, ErrorInReply, PrefixVariant, StreamAssembler, raise_if_failed
from earmark.orchestrator.wire.billing_facts import TOOL_PROMPT, BillingFacts
from earmark.orchestrator.wire.encoding import Json, encode

_FIELDS = openai_common.SHARED_FIELDS | {
    *("n", "response_format", "reasoning_effort", "verbosity", "modalities", "functions", "function_call"),
    *("stop", "seed", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs"),
    *("top_k", "min_p", "repetition_penalty", "chat_template_kwargs"),  # other servers' sampling options
}
_MESSAGE_FIELDS = frozenset(
    {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal", "annotations", "parsed"}
    | {"reasoning_content", "reasoning"}
    | {"provider_specific_fields"}  # LiteLLM leaves it on the replies that its users send back
)
_THINKING = ("reasoning_content", "reasoning")
"""Where other servers put thinking, which some of them need back."""
_FINISHED = frozenset(
    {"stop", "tool_calls", "function_call"}
    | {"eos", "eos_token", "stop_sequence", "end_turn", "tool_call", "tool_use", "complete"}  # other servers' words
)


class Chat(openai_common.OpenAIApi):
    name = "openai-chat"
    path = "/chat/completions"
    items_key = "messages"
    text_part = "text"
    limit_keys = ("max_completion_tokens", "max_tokens")
    has_own_count = False
    stream_fields = b'"stream":true,"stream_options":{"include_usage":true},'

    def fields(self, model: str, settings: Settings, variant: PrefixVariant) -> Json:
        fields: Json = {"model": model}
        functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in settings.tools]
        if functions or settings.hosted_tools:
            fields["tools"] = [*({"type": "function", "function": each} for each in functions), *settings.hosted_tools]
            if variant.tools_off:
                fields["tool_choice"] = "none"
        if settings.schema:
            shape = {"name": "answer", "schema": settings.schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": shape}
        if settings.effort:
            fields["reasoning_effort"] = settings.effort
        return fields

    def opening(self, settings: Settings) -> list[Json]:
        return [{"role": "system", "content": settings.instructions}] if settings.instructions else []

    def items(self, message: Message) -> list[Json]:
        if isinstance(message, ToolResults):
            return [{"role": "tool", "tool_call_id": r.call_id, "content": r.text} for r in message.results]
        if isinstance(message, Reply):
            if not message.tool_calls:
                return [{"role": "assistant", "content": message.text or NO_TEXT}]
            calls = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in message.tool_calls
            ]
            return [{"role": "assistant", "content": message.text or None, "tool_calls": calls}]
        files = [
            {"type": "file", "file": {"filename": "attachment.pdf", "file_data": file.data_url}}
            if file.is_pdf
            else {"type": "image_url", "image_url": {"url": file.data_url, "detail": "high"}}
            for file in message.attachments
        ]
        content = [*files, {"type": "text", "text": message.text}] if files else message.text
        return [{"role": "user", "content": content}]

    def inspect(self, fields: Json, billing: BillingFacts) -> None:
        billing.allow_only(fields, _FIELDS)
        openai_common.inspect_shared(fields, billing)
        openai_common.inspect_format(
            ((fields.get("response_format") or {}).get("json_schema") or {}).get("schema"), billing
        )
        billing.ask_effort(fields.get("reasoning_effort"))
        for function in fields.get("functions") or ():
            billing.allowance += TOOL_PROMPT
            billing.schema(function.get("parameters"))
        if fields.get("modalities") not in (None, ["text"]):
            billing.refuse("audio output")
        if (choices := fields.get("n")) is not None:
            if type(choices) is not int or choices < 1:
                raise ValueError("n")
            billing.choices = choices

    def inspect_item(self, item: Json, model: str, billing: BillingFacts) -> None:
        billing.allow_only(item, _MESSAGE_FIELDS, "messages.")
        openai_common.inspect_parts(item.get("content"), model, billing)

    def count_body(self, fields: Json, items: list[Json]) -> Json:
        """Chat has no count endpoint, so the JSON is counted as one Responses prompt, which errs high."""
        files = []
        for item in items:
            if isinstance(parts := item.get("content"), list):
                files += [_as_input(part) for part in parts if part["type"] in ("file", "image_url")]
                item["content"] = [part for part in parts if part["type"] not in ("file", "image_url")]
        shown = {name: fields[name] for name in ("functions", "response_format") if name in fields}
        tools = [{"type": tool["type"], **tool[tool["type"]]} for tool in fields.get("tools") or ()]
        text = {"type": "input_text", "text": encode([shown, items]).decode()}
        return {"model": fields["model"], "tools": tools, "input": [{"role": "user", "content": [*files, text]}]}

    def reply(self, body: Json) -> Reply:
        if body.get("error"):
            raise ErrorInReply(body["error"])
        choice = body["choices"][0]
        if choice.get("error"):
            raise ErrorInReply(choice["error"])
        message = choice["message"]
        calls = [
            openai_common.tool_call(call["id"], call["function"]["name"], call["function"]["arguments"] or "")
            for call in message.get("tool_calls") or ()
            if "function" in call
        ]
        reply = Reply(message.get("content") or message.get("refusal") or "", tuple(calls))
        finish = (choice.get("finish_reason") or ("stop" if body.get("usage") else "")).lower()
        if finish == "content_filter" or message.get("refusal"):
            reply.finish = "declined"
        elif finish not in _FINISHED:
            raise_if_failed(finish)
            reply.finish = "cut_off"
        elif calls and ("reasoning_content" in message or "reasoning" in message):
            reply.items = [self.items(reply)[0] | {name: message[name] for name in _THINKING if message.get(name)}]
        return reply

    def hides_cut_offs(self, body: Json) -> bool:
        return not body["choices"][0].get("finish_reason")

    def _usage(self, body: Json) -> Usage:
        return openai_common.read_usage(body, "prompt_tokens", "completion_tokens")

    def assembler(self) -> StreamAssembler:
        return _Stream()


def _as_input(part: Json) -> Json:
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    image = part["image_url"]
    return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}


class _Stream(StreamAssembler):
    """Assembles the first choice. The usage covers them all."""

    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {}
        self._calls: dict[int, tuple[Json, list[str]]] = {}
        self._finish: str | None = None
        self._totals: Json = {}

    def feed(self, event: Json) -> str:
        if event.get("error"):
            raise ErrorInReply(event["error"])
        text = ""
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                if choice.get("error"):
                    raise ErrorInReply(choice["error"])
                text = self._extend(choice.get("delta") or {})
                if choice.get("finish_reason") and (not self._finish or self._finish in _FINISHED):
                    self._finish = choice["finish_reason"]
        if event.get("service_tier"):
            self._totals["service_tier"] = event["service_tier"]
        if event.get("usage"):
            self._totals["usage"] = event["usage"]
            self.done = bool(self._finish) and not event.get("choices")
        return text

    def _extend(self, delta: Json) -> str:
        for name in ("content", "refusal", *_THINKING):
            if delta.get(name):
                self._texts.setdefault(name, []).append(delta[name])
                self._totals.pop("usage", None)  # any so far was a running count
        for piece in delta.get("tool_calls") or ():
            _, arguments = self._calls.setdefault(piece.get("index", len(self._calls)), (piece, []))
            arguments.append((piece.get("function") or {}).get("arguments") or "")
            self._totals.pop("usage", None)
        return delta.get("content") or ""

    def end(self, *, said_done: bool = True) -> None:
        self.done = self._finish is not None or (said_done and "usage" in self._totals)

    def body(self) -> Json:
        calls = [
            call | {"function": call["function"] | {"arguments": "".join(arguments)}}
            for call, arguments in self._calls.values()
            if "function" in call
        ]
        message: Json = {name: "".join(pieces) for name, pieces in self._texts.items()}
        return self._totals | {"choices": [{"message": message | {"tool_calls": calls}, "finish_reason": self._finish}]}
