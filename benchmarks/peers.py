"""Time Earmark beside Agno, pydantic-ai, openai-agents and LangChain, on the same work.

    python benchmarks/peers.py [--quick] [--json] [--rounds N] [--only WORK ...]

The first run installs each peer into an environment of its own in your cache folder; after that nothing leaves
loopback. Each measurement has a fresh process and is checked for the right calls, tool runs and answers. The frameworks
take turns, and a figure is the median of its rounds. `contestants/speed_*.py` hold each framework's code.
"""

import argparse
import asyncio
import json
import statistics
import sys
from collections import defaultdict
from typing import NamedTuple

from environments import EARMARK, PEERS, describe, hardware, run_contestant
from peers_mock import Mock


class Row(NamedTuple):
    work: str
    figure: str
    unit: str
    meaning: str


ROWS = {
    "loop": Row("loop", "cpu_us", "µs", "CPU per call in a tool loop of 10 calls, with an in-process model"),
    "step_200": Row("step_200", "cpu_us", "µs", "CPU per call from step 190 to step 210 of one such loop"),
    "fanout": Row("fanout", "wall_ms", "ms", "wall time of 5,000 workers of 3 calls, all in flight together"),
    "fanout_memory": Row("fanout", "peak_mb", "MB", "peak memory of that process, imports included"),
    "http_short": Row("http_short", "cpu_us", "µs", "client CPU per call: the loop, by the openai SDK over loopback"),
    "http_long": Row("http_long", "cpu_us", "µs", "the same, after 100 messages of history"),
    "fanout_1000": Row("fanout_1000", "wall_ms", "ms", "wall time of 1,000 workers, to show how Earmark scales"),
}
WORKS = list(dict.fromkeys(row.work for row in ROWS.values()))
EARMARK_ALONE = "fanout_1000"


async def measure(names, works, rounds):
    """Every round's figures, by work and framework."""
    samples, mock = defaultdict(list), Mock()
    async with mock.serve() as url:
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", file=sys.stderr)
            first = number % len(names)
            for work in works:
                for name in [EARMARK] if work == EARMARK_ALONE else names[first:] + names[:first]:
                    mock.calls = 0
                    figures = await run_contestant(name, "speed.py", work, url=url)
                    if mock.calls != (due := figures["http_calls"]):
                        raise RuntimeError(f"{name} sent {mock.calls} requests in {work}, where {due} were due.")
                    samples[work, name].append(figures)
    return samples


def report(names, samples):
    """Print the table, and return Earmark's figure over the best peer's for each row."""
    ratios = {}
    print(" " * 18 + "".join(f"{name:>16}" for name in names) + "   ratio")
    for label, row in ROWS.items():
        series = {name: [each[row.figure] for each in samples[row.work, name]] for name in names}
        medians = {name: statistics.median(values) for name, values in series.items() if values}
        if not medians:
            continue
        cells = (f"{median:,.0f} ±{_spread(series[name]):>3.0%}" for name, median in medians.items())
        line = f"{label:<14}{row.unit:<4}" + "".join(f"{cell:>16}" for cell in cells)
        ours = medians.pop(EARMARK)
        if medians:
            best = min(medians, key=medians.get)
            ratios[label] = round(ours / medians[best], 3)
            line += f"   {ratios[label]:.2f} of {best}"
        print(line)
    print("\nLower is better. ± is half the range of the rounds.")
    for label, row in ROWS.items():
        print(f"{label}: {row.meaning}")
    return ratios


def _spread(values):
    return (max(values) - min(values)) / 2 / statistics.median(values)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="compare with Agno alone, in fewer rounds")
    parser.add_argument("--json", action="store_true", help="end with Earmark's figures over the best peer's")
    parser.add_argument("--rounds", type=int, choices=range(1, 26), metavar="N", help="5 by default, or 3 if quick")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS, metavar="WORK", help=", ".join(WORKS))
    options = parser.parse_args()
    names = [EARMARK, *(["Agno"] if options.quick else PEERS)]
    rounds = options.rounds or (3 if options.quick else 5)
    versions = ", ".join(map(describe, names))
    samples = asyncio.run(measure(names, options.only, rounds))
    print(f"{versions}\n{hardware()}\nRounds: {rounds}\n")
    ratios = report(names, samples)
    if options.json:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main()
