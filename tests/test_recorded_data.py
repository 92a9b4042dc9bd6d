"""Replays recordings of real providers and real agents, from the folder that EARMARK_TEST_RECORDED_DATA names."""

import json
import os
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def replay(script, recording):
    """The benchmark's figures, and all that it printed, which names each case that went wrong."""
    path = Path(os.environ["EARMARK_TEST_RECORDED_DATA"], recording)
    printed = subprocess.check_output([sys.executable, BENCHMARKS / script, path, "--json"], text=True)
    return json.loads(printed.splitlines()[-1]), printed


def test_no_recorded_call_is_above_its_bound_or_has_its_usage_misread():
    figures, printed = replay("bounds.py", "provider-exchanges.jsonl.gz")
    assert (figures["under_bound"], figures["usage_misread"]) == (0, 0), printed
    assert figures["admitted"] > 2 * figures["refused"], (
        printed
    )  # refusing a request is no way to stay within its bound


def test_no_healthy_run_is_stopped_and_the_stuck_ones_are_caught():
    figures, printed = replay("loops.py", "agent-runs.jsonl.gz")
    assert figures["healthy"] > 0 and figures["healthy_stopped"] == 0, printed
    assert figures["stuck_caught"] > 0.99 * figures["stuck"], printed
