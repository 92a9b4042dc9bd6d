"""An agent that edits code and runs real tests. With a real model, sandbox it: the tests run what the model wrote."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from scripts import CODING, simulated

from earmark.agents import Agent, Context
from earmark.guards import Progress
from earmark.orchestrator import Runtime, events

FILES = {
    "stats.py": "def median(values):\n    return values[len(values) // 2]\n",
    "test_stats.py": "import unittest\nfrom stats import median\n\n"
    "class Median(unittest.TestCase):\n    def test_unsorted(self):\n        self.assertEqual(median([3, 1, 2]), 2)\n",
}


def read(name: Literal["stats.py", "test_stats.py"], context: Context[Path]) -> str:
    """Read a file."""
    return (context.deps / name).read_text()


def edit(name: Literal["stats.py"], old: str, new: str, context: Context[Path]) -> str:
    """Replace text that occurs exactly once."""
    if (text := read(name, context)).count(old) != 1:
        raise ValueError(f"That text occurs {text.count(old)} times.")
    (context.deps / name).write_text(text.replace(old, new))
    context.report(Progress.FILES_CHANGED, f"edited {name}")
    return "Edited."


def run_tests(context: Context[Path]) -> str:
    """Run the tests."""
    command = [sys.executable, "-B", "-m", "unittest"]
    tests = subprocess.run(command, cwd=context.deps, capture_output=True, text=True, timeout=60)
    if tests.returncode == 0:
        context.report(Progress.TESTS_IMPROVED, "the tests pass")
    return tests.stderr


def show(event: events.Event) -> None:
    if isinstance(event, events.ProgressReported):
        print(f"progress: {event.note}")


coder = Agent(simulated(CODING), instructions="Make the tests pass.", tools=[read, edit, run_tests])
with TemporaryDirectory() as folder:
    for name, text in FILES.items():
        Path(folder, name).write_text(text)
    result = Runtime(listeners=[show]).run_sync(coder, "Fix median()", "0.50", deps=Path(folder))
print(f"{result.output}\n{result.status}: ${result.spent:.4f}")
