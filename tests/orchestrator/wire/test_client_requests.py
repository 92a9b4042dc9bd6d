import pytest

from earmark.agents import Usage
from earmark.orchestrator._wire import APIS
from earmark.orchestrator._wire.client_requests import UsageCache
from earmark.orchestrator._wire.dialect import Dialect
from earmark.orchestrator._wire.provider_ids import ids_in_request

TEXT = {"type": "text", "text": "Read this."}
MARKED = TEXT | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
FILE = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def body(block, turns):
    later = [{"role": role, "content": "More."} for _ in range(turns) for role in ("assistant", "user")]
    return {"model": "claude-sonnet-4-6", "messages": [{"role": "user", "content": [block]}, *later]}


def what_is_read(cache, dialect, sent):
    parsed = cache.parse(dialect, sent)
    request = parsed.request
    return request.items, request.size, request.billing, ids_in_request(request, sent["messages"], parsed.notable)


@pytest.mark.parametrize("edit", [None, lambda message: message | {"content": "Edited."}], ids=["as sent", "edited"])
@pytest.mark.parametrize(
    ("before", "now"), [(TEXT, TEXT), (TEXT, MARKED), (MARKED, TEXT), (FILE, FILE), (IMAGE, IMAGE)]
)
def test_request_that_extends_another_is_read_as_if_it_were_new(before, now, edit):
    dialect, cache = Dialect(APIS["anthropic"], edit_message=edit), UsageCache()
    for turns in (0, 1):
        assert cache.remember(cache.parse(dialect, body(before, turns)), Usage(10, 10), {})

    assert len(cache.parse(dialect, body(now, 2)).request.anchors) == 2
    assert what_is_read(cache, dialect, body(now, 2)) == what_is_read(UsageCache(), dialect, body(now, 2))
