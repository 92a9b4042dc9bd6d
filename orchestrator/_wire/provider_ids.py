"""The ids by which a request reaches what a provider keeps: responses, their items, files and containers."""

from collections.abc import Iterable, Iterator

from earmark.orchestrator._wire.billing_facts import BillingFacts
from earmark.orchestrator._wire.encoding import Json
from earmark.orchestrator._wire.request import Request

_ID_KEYS = frozenset(
    {"previous_response_id", "previous_message_id", "conversation", "container", "container_id", "skill_id"}
    | {"file_id", "file_ids", "vector_store_ids", "vault_ids", "memory_store_id", "tunnel_id"}
)
_NOT_LOOKED_UP = frozenset(
    {"input", "arguments", "parameters", "input_schema", "output_schema", "schema", "input_examples", "headers"}
    | {"metadata", "client_metadata", "attributes", "diagnostics"}
)
"""What is under these keys is the application's own, such as a tool's argument that happens to be named `file_id`."""


def may_name_ids(message: bytes) -> bool:
    return b'"file_id' in message or b'"container' in message or b"_store_id" in message


def ids_in_request(request: Request, items: object, notable: Iterable[int]) -> list[str]:
    """`items` are its messages as the client sent them. `notable` has the index of each that `may_name_ids`."""
    found = list(ids_in(request.fields))
    if isinstance(items, list):
        if any(may_name_ids(request.items[index]) for index in notable):
            found += ids_in(items)
        if request.prefix.api.items_key == "input":
            found += [name for item in items if "id" in item and (name := _looked_up(request, item))]
    return found


def ids_in(value: object) -> Iterator[str]:
    for key, part in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if key in _ID_KEYS and not (key == "skill_id" and not str(part).startswith("skill")):  # the vendor's own
            named = part if isinstance(part, list) else [part.get("id") if isinstance(part, dict) else part]
            yield from (each for each in named if each and isinstance(each, str))
        if isinstance(part, dict | list) and key not in _NOT_LOOKED_UP:
            yield from ids_in(part)


def _looked_up(request: Request, item: Json) -> str | None:
    """The item's id, if the provider takes its content from there and not from the request."""
    if item.get("type") in ("reasoning", "compaction") and item.get("encrypted_content"):
        return None
    request.prefix.api.inspect_item(item, request.fields["model"], facts := BillingFacts())
    return str(item["id"]) if item["id"] and (facts.sealed or facts.earlier_items) else None
