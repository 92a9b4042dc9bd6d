"""What `Branch.pay` has bought, kept so that a resumed run is handed the same value without buying it again."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from earmark.agents.errors import Stopped
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.runtime.resume.fingerprint import digest
from earmark.orchestrator.runtime.resume.journal import Journal

Work = Callable[[], Any]


class Purchases:
    """Purchases of one name, price and key are told apart by their order."""

    def __init__(self, journal: Journal, path: str) -> None:
        self._journal, self._path = journal, path
        self._made: Counter[str] = Counter()
        self._failed: dict[object, str] = {}

    def place_of(self, name: str, price: Pico, key: str | None, work: Work) -> str:
        """Where the next such purchase is recorded. Another try at one that failed takes its place."""
        what = digest(name, price, key)
        if retried := self._failed.pop((what, work if key is None else None), None):
            return retried
        self._made[what] += 1
        return f"purchase {what} {self._made[what]}"

    def failed(self, place: str, key: str | None, work: Work) -> None:
        self._failed[place.split()[1], work if key is None else None] = place

    def record(self, place: str, work: Work, value: object) -> None:
        """Only a form that reads back equal is kept. Without one, the record says no more than that it was bought."""
        class_name = [type(value).__module__, type(value).__qualname__]
        saved: dict[str, Any] = {}
        for form in ({"class": None}, {"class": class_name}):
            with suppress(Exception):  # the value and its type are the application's, and may raise anything
                adapter = _adapter(work, form["class"])
                restored = adapter.validate_json(text := adapter.dump_json(value, warnings="error").decode())
                if type(restored) is type(value) and restored == value:
                    saved = form | {"json": text}
                    break
        self._journal.write(entries=[self._journal.entry(self._path, place, saved)])

    def recall(self, place: str, name: str, work: Work) -> tuple[Any] | None:
        """The value, in a tuple, if it was bought before."""
        if (saved := self._journal.recall(self._path, place)) is None:
            return None
        with suppress(Exception):
            return (_adapter(work, saved["class"]).validate_json(saved["json"]),)
        raise Stopped(
            "result_not_stored",
            f"{name} was paid for before the run was resumed, and its result can't be read back; have its function "
            "return JSON values, or annotate it with a return type that pydantic can store.",
        )


def _adapter(work: Work, class_name: list[str] | None) -> TypeAdapter[Any]:
    """For a class of a module that is already loaded, or else for the function's return type."""
    if class_name:
        return TypeAdapter(attrgetter(class_name[1])(sys.modules[class_name[0]]))
    hints = {}
    with suppress(NameError, TypeError):
        hints = get_type_hints(work.func if isinstance(work, partial) else work)
    return TypeAdapter(hints.get("return", Any))
