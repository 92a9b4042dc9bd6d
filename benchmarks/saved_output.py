"""Reading back what a benchmark printed with `--json`."""

import json
from argparse import ArgumentTypeError
from pathlib import Path


def read_figures(path):
    """The JSON on the file's last line. It serves as the type of a command-line argument."""
    try:
        return json.loads(Path(path).read_text(encoding="utf-8").strip().rpartition("\n")[2])
    except (OSError, ValueError) as error:
        raise ArgumentTypeError(f"{path} is not the saved output of a benchmark run with --json: {error}") from error
