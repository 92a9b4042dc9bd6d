"""Figures for other programs. Money is written in full, as text, so that no reader rounds it."""

import csv
import io
import unicodedata
from dataclasses import fields, is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from earmark.orchestrator.review._period_report import Report

_COLUMNS = ["tenant", "feature", "spent", "measured", "assumed", "calls", "breaches", "runs", "successes"]
_COLUMNS += ["cost_per_success", "cost_per_run", "ran_out", "underused"]


def as_json(value: Any) -> Any:
    """Any of the review's figures, as plain lists and dicts. A span of time is in seconds."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {as_json(key): as_json(each) for key, each in value.items()}
    return as_json(value._asdict()) if hasattr(value, "_asdict") else [as_json(each) for each in value]


def as_csv(report: Report) -> str:
    """One row for each tenant and feature."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*_COLUMNS, "simulated"])
    for line in report.lines:
        figures = [as_json(getattr(line, column)) for column in _COLUMNS[2:]]
        writer.writerow(
            [_escape_formula(line.tenant), _escape_formula(line.feature), *figures, str(report.simulated).lower()]
        )
    return text.getvalue()


def _escape_formula(name: str | None) -> str | None:
    """A spreadsheet runs a cell that starts like a formula. Some start a new cell at a semicolon."""
    if not name:
        return name
    pieces = [(piece, unicodedata.normalize("NFKC", piece).lstrip(' "')) for piece in name.split(";")]
    return ";".join(f"'{piece}" if start.startswith(("=", "+", "-", "@")) else piece for piece, start in pieces)
