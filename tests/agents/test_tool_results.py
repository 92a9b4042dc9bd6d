"""What the model is shown of a tool's result: all of the data, or an error."""

import asyncio
import itertools
import json
import sqlite3
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from types import MappingProxyType, SimpleNamespace
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from pydantic import Base64Bytes, BaseModel, Field, SecretStr, field_serializer

from earmark.agents import Agent, Tool, tool
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import ScriptedModel, use

NAN, INF, BIG = float("nan"), float("inf"), 1234567890123456789012
FRAME = pd.DataFrame({"n": range(61)})
TABLE = {"columns": ["n"], "rows": [[n] for n in range(61)]}


async def result_of(function, **arguments):
    model = ScriptedModel([use("fetch", **arguments), "Done."])
    result = await Runtime().run(Agent(model, tools=[function]), "Go.", "5")
    assert result.output == "Done."
    return result.messages[2].results[0]


@pytest.fixture(params=["sync", "async"])
def returned(request):
    def returned(make, **options):
        async def fetch():
            return make()

        return result_of(tool(name="fetch", **options)(fetch if request.param == "async" else lambda: make()))

    return returned


class Box(BaseModel):
    value: Any


class Reading(BaseModel):
    level: float
    card: str = "1234"
    steps: Iterable[int]
    photo: Base64Bytes
    password: SecretStr
    connection: Any = Field(exclude=True)

    @field_serializer("card", when_used="json")
    def last_digits(self, card):
        return card[-2:]


@dataclass(frozen=True)
class Frozen:
    value: object


class Money:
    def __str__(self):
        return "about $5..."


class Point:
    def __repr__(self):
        return "Point(1, 'wait...')"


class Response:
    def __repr__(self):
        return "<Response [200]>"


class QuerySet:
    def __iter__(self):
        return iter(range(30))

    def __repr__(self):
        return "[0, 1, ...]"


async def numbers():
    yield 1
    yield FRAME


WHOLE = {
    "frame": (lambda: FRAME, TABLE),
    "long cell": (lambda: pd.DataFrame({"a": ["x" * 99]}), {"columns": ["a"], "rows": [["x" * 99]]}),
    "equal names": (lambda: pd.DataFrame([[1, 2.5]], columns=["a", "a"]), {"columns": ["a", "a"], "rows": [[1, 2.5]]}),
    "series": (lambda: FRAME["n"], TABLE),
    "grouped": (
        lambda: pd.DataFrame({"city": ["a", "a"], "usd": [1, 2]}).groupby("city").usd.sum(),
        {"columns": ["city", "usd"], "rows": [["a", 3]]},
    ),
    "groups": (lambda: FRAME[:1].groupby("n"), [[0, {"columns": ["n"], "rows": [[0]]}]]),
    "missing cells": (lambda: [pd.NaT, pd.NA, np.float32("nan")], [None, None, "NaN"]),
    "nanoseconds": (lambda: pd.Timestamp("2027-01-02 00:00:00.000000001"), "2027-01-02T00:00:00.000000001"),
    "index": (lambda: pd.Index(range(200)), list(range(200))),
    "array": (lambda: np.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
    "array of times": (lambda: np.array(["2027-01-02"], "M8[ns]"), ["2027-01-02T00:00:00.000000000"]),
    "record array": (lambda: np.array([(1, 2)], [("a", "i4"), ("b", "i4")]), {"a": [1], "b": [2]}),
    "numpy scalars": (lambda: {np.int64(1): [np.int64(2), np.bool_(True), np.float64(0.5)]}, {"1": [2, True, 0.5]}),
    "generator": (lambda: (n for n in range(3)), [0, 1, 2]),
    "iterables": (lambda: [map(str, [1]), range(2), {"a": 1}.values()], [["1"], [0, 1], [1]]),
    "query set": (QuerySet, list(range(30))),
    "async generator": (numbers, [1, TABLE]),
    "coroutine": (lambda: asyncio.sleep(0, FRAME), TABLE),
    "not finite": (lambda: [NAN, INF, -INF, None], ["NaN", "Infinity", "-Infinity", None]),
    "bytes": (lambda: [b"caf\xc3\xa9", b"\xff\xfe"], ["café", {"base64": "//4="}]),
    "big integer": (lambda: {"id": BIG}, {"id": BIG}),
    "equal keys": (lambda: {1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
    "mappings": (lambda: MappingProxyType({"a": SimpleNamespace(b=FRAME)}), {"a": {"b": TABLE}}),
    "nested": (
        lambda: {"a": Box(value=[Frozen(iter([1])), FRAME, INF, b"\xff"])},
        {"a": {"value": [{"value": [1]}, TABLE, "Infinity", {"base64": "/w=="}]}},
    ),
    "model with its own rules": (
        lambda: Reading(level=INF, steps=range(2), photo=b"/w==", password="hunter2", connection=itertools.count()),
        {"level": "Infinity", "card": "34", "steps": [0, 1], "photo": "/w==", "password": "**********"},
    ),
    "honest text": (
        lambda: [PurePosixPath("/a"), ValueError("bad"), Money(), Point()],
        ["/a", "bad", "about $5...", "Point(1, 'wait...')"],
    ),
}


@pytest.mark.parametrize(("make", "expected"), WHOLE.values(), ids=WHOLE)
async def test_all_the_data_reaches_the_model(returned, make, expected):
    result = await returned(make)
    assert not result.failed, result.text
    assert json.loads(result.text) == expected


async def test_bytes_that_are_text_are_shown_as_text(returned):
    assert (await returned(lambda: b"total 0\n")).text == "total 0\n"


REFUSED = {
    "default repr": (object, "doesn't show its data"),
    "summary repr": (lambda: Box(value={"a": Response()}), "Response, whose text doesn't show its data"),
    "xml": (lambda: ElementTree.fromstring("<a>text</a>"), "doesn't show its data"),
    "function": (lambda: len, "doesn't show its data"),
    "coroutines": (lambda: [asyncio.sleep(0), asyncio.sleep(0)], "never awaited"),
    "nested async generator": (lambda: {"rows": numbers()}, "never awaited"),
    "endless": (lambda: Box(value=itertools.count()), "past 100,000 items"),
    "endless and wide": (lambda: itertools.repeat("x" * 2**20), "32 MB"),
    "huge array": (lambda: np.broadcast_to(0, (10**5, 10**5)), "10,000,000,000 cells"),
    "failing generator": (lambda: (1 // n for n in (1, 0)), "ZeroDivisionError"),
}


@pytest.mark.parametrize(("make", "problem"), REFUSED.values(), ids=REFUSED)
async def test_a_result_that_cannot_be_shown_whole_is_a_tool_error(returned, make, problem):
    result = await returned(make)
    assert result.failed and problem in result.text


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
async def test_tables_of_other_libraries_are_whole(returned, library):
    module = pytest.importorskip(library)
    table = (module.DataFrame if library == "polars" else module.table)({"n": list(range(61))})
    assert json.loads((await returned(lambda: [table, table["n"]])).text) == [TABLE, list(range(61))]


async def test_a_cursor_is_read_in_the_thread_that_opened_it():
    def fetch():
        database = sqlite3.connect(":memory:")
        database.row_factory = sqlite3.Row
        yield from database.execute("select 1 as n")
        database.close()

    assert (await result_of(fetch)).text == '[{"n":1}]'


async def test_a_slow_endless_generator_is_closed_at_the_timeout(returned):
    closed = threading.Event()

    def ticks():
        try:
            while True:
                yield time.sleep(0.005)
        finally:
            closed.set()

    assert "did not finish in 0.2 seconds" in (await returned(ticks, timeout_s=0.2)).text
    assert closed.wait(5)


@pytest.mark.parametrize(("pause_s", "timeout_s", "problem"), [(0, 60, "32 MB"), (60, 0.05, "did not finish")])
async def test_an_endless_async_generator_ends_at_the_limit_or_the_timeout(pause_s, timeout_s, problem):
    @tool(timeout_s=timeout_s)
    async def fetch():
        while True:
            yield "x" * 2**20
            await asyncio.sleep(pause_s)

    result = await result_of(fetch)
    assert result.failed and problem in result.text


async def test_a_tool_built_directly_gets_long_integers_exactly_and_may_return_a_table():
    async def run(arguments, context):
        return [arguments, FRAME]

    result = await result_of(Tool(name="fetch", description="", parameters={"type": "object"}, run=run), id=BIG + 1)
    assert json.loads(result.text) == [{"id": BIG + 1}, TABLE]
