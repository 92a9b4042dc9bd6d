import json
from datetime import UTC, datetime

import pytest

from earmark.orchestrator import SetupError
from earmark.orchestrator.reconcile import read_bill
from earmark.orchestrator.reconcile._bill import model_key

HEADER = "usage_date_utc,model,token_type,cost_usd,cost_type\n"
CLEAN = (
    HEADER
    + "2026-03-02,Claude Sonnet 4.6,output,1234.50,token\n2026-03-13,Claude Haiku 3.5,input_no_cache,0.07,token\n"
)
OPENAI = "start_time,end_time,start_time_iso,end_time_iso,amount_value,amount_currency,line_item\n"


def bucket(day, *results, hour="00:00:00Z"):
    return {"starting_at": f"2026-03-{day:02}T{hour}", "ending_at": f"2026-03-{day + 1:02}T{hour}", "results": results}


def cost(amount, model, kind, **more):
    return {"amount": amount, "currency": "USD", "model": model, "token_type": kind} | more


PAGES = [
    {"data": [bucket(2, cost("123450", "claude-sonnet-4-6", "output_tokens"))], "has_more": True},
    {"data": [bucket(13, cost("7.0", "claude-3-5-haiku-20241022", "uncached_input_tokens"))], "has_more": False},
]


@pytest.fixture
def read(tmp_path):
    def read(*contents):
        paths = [tmp_path / f"export-{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (f"{datetime.fromtimestamp(each.start, UTC):%m-%d}", model_key(item.model), item.kind, item.cost / 10**12)
            for each in read_bill(*paths).costs
            for item in each.items
        ]

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Costs for March\n\n" + CLEAN + ",,,,\nTotal,,,1234.57,\n",
        CLEAN.replace(HEADER, " Usage Date (UTC), Model ,Token Type,Cost USD,COST_TYPE\n"),
        CLEAN.replace("1234.50", '"$1,234.50"').replace("2026-03-02", "3/2/2026").replace("2026-03-13", "3/13/2026"),
        CLEAN.replace("2026-03-02", "02/03/26").replace("2026-03-13", "13/03/26"),
        CLEAN.replace("2026-03-02", "46083").replace("2026-03-13", "13-Mar-26"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1234.50", "1.234,5").replace("0.07", "0,07"),
        CLEAN.replace(",", "\t"),
        json.dumps(PAGES),
        "\ufeff" + "\r\n".join(json.dumps(page, indent=2) for page in PAGES),
    ],
    ids=lambda _: "",
)
def test_export_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == [
        ("03-02", "claude-sonnet-4-6", "output", 1234.5),
        ("03-13", "claude-haiku-3-5", "input", 0.07),
    ]


def test_openai_line_items_idle_days_and_spoilt_timestamps_are_read(read):
    day = "1.77E+09,1.77E+09,2026-03-02T00:00:00,2026-03-03T00:00:00"
    lines = ['0E-6176,usd,"gpt-5-2025-08-07, cached input"', "0.5,usd,web search tool calls", ",,"]
    assert read(OPENAI + "".join(f"{day},{line}\n" for line in lines)) == [
        ("03-02", "gpt-5", "cache_read", 0),
        ("03-02", "web search", None, 0.5),
    ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("invoice,total\n7,12.00\n", "line 1: 'invoice,total' is not the header .* give the Usage and Cost exports"),
        ("", "line 1"),
        (HEADER, "a header and no rows"),
        (CLEAN.encode("utf-16"), "save it as CSV UTF-8"),
        (b"%PDF-1.7", "is not UTF-8 text"),
        (CLEAN.replace("0.07", "seven"), "line 3: 'seven' is not a number"),
        (CLEAN.replace("0.07", ""), "line 3: it has no amount"),
        (CLEAN.replace("1234.50", "1,234.50"), "line 2: it has 6 cells and the header has 5"),
        (CLEAN[:-8], "line 3: it has 4 cells"),
        (HEADER.replace(",", ";") + "2026-03-02;m;output;1,234;token", "line 2: '1,234' could have a decimal mark"),
        (HEADER + "3/2/2026,m,output,1,token", "line 2: '3/2/2026' could have its day or its month first"),
        (HEADER + "2026-03-02,--,output,1,token", "line 2: .* grouped by model"),
        (HEADER + "2026-03,m,output,1,token", "line 2: '2026-03' is not a day"),
        (OPENAI + "1772409600,1772496000,,,2.5,usd,", "line 2: .* grouped by line item"),
        (OPENAI + "1772409600,1773014400,,,2.5,usd,x", "line 2: its period is not within one UTC day"),
        ('{\n"data": [,]}', "line 2: it is not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"error": {"type": "authentication_error"}}', "is not a usage or cost report"),
        (json.dumps(bucket(2, hour="00:00:00-08:00")), "bucket 1: its period is not within one UTC day"),
        (json.dumps(bucket(2, cost("1", "m", "x", currency="EUR"))), "result 1: it is in EUR"),
        (json.dumps(bucket(2, cost("NaN", "m", "x"))), "result 1 is not a usage or cost report"),
        (json.dumps(bucket(2, {"images": 2})), "neither token usage nor a cost"),
        (json.dumps(bucket(2, {"uncached_input_tokens": 2})), "export the usage again, grouped by model"),
        (json.dumps(PAGES * 2), "bucket 3, result 1: it is there twice"),
    ],
    ids=lambda _: "",
)
def test_wrong_export_is_refused_with_the_place_and_the_fix(read, saved, message):
    with pytest.raises(SetupError, match=message):
        read(saved)


def test_exports_that_overlap_are_refused(read):
    with pytest.raises(SetupError, match="for a time that another file does too"):
        read(CLEAN, json.dumps(PAGES))
