"""The Responses API with its memory: `previous_response_id`, and items that are named by their id alone."""

from dataclasses import replace

from earmark.orchestrator.testing._simulator.api import Answer, Json, Request
from earmark.orchestrator.testing._simulator.responses import Responses
from earmark.orchestrator.testing._simulator.rules import Rejection


class StoredResponses(Responses):
    def __init__(self) -> None:
        self._histories: dict[str, list[Json]] = {}
        self._items: dict[str, Json] = {}

    def read(self, body: Json, *, counting: bool) -> Request:
        given, previous = body["input"], body.get("previous_response_id")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else list(map(self._written_out, given))
        if previous and previous not in self._histories:
            raise Rejection(f"Previous response with id '{previous}' not found.", code="previous_response_not_found")
        whole = body | {"input": self._histories[previous] + items if previous else items}
        return replace(super().read(whole, counting=counting), body=whole)

    def plain(self, answer: Answer) -> Json:
        response, body = super().plain(answer), answer.request.body
        if body.get("store") is not False:
            self._histories[response["id"]] = body["input"] + response["output"]
            self._items |= {item["id"]: item for item in response["output"]}
        return response

    def _written_out(self, item: Json) -> Json:
        if item.get("type") == "item_reference":
            if item["id"] not in self._items:
                raise Rejection(f"Item with id '{item['id']}' not found.", status=404)
            return self._items[item["id"]]
        if item.get("type") == "reasoning" and not item.get("encrypted_content"):
            return self._items.get(item.get("id", ""), item)
        return item
