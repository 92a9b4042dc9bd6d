import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.fixture
def run_benchmark():
    """Run one as a command, and return its figures if it was asked for them."""

    def run(script, *arguments):
        printed = subprocess.check_output([sys.executable, BENCHMARKS / script, *arguments], text=True)
        return json.loads(printed.splitlines()[-1]) if "--json" in arguments else None

    return run
