"""Earmark's gateway beside the LiteLLM proxy, on one mock provider.

    python benchmarks/gateway.py [--quick] [--json]

Earmark holds every call against an agent, a run and a tenant, in SQLite on disk, before it sends it. LiteLLM has no
database, and so no budgets. Each is one process. The first run installs LiteLLM into an environment of its own in your
cache folder; after that nothing leaves loopback. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import json
import os
import resource
import secrets
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import platformdirs
import psutil
import uvloop
from gateway_load import MODEL, STREAM_EVENTS, TICK_S, TOKENS, Target, hammer, open_streams

from earmark.orchestrator.gateway import create_key
from earmark.orchestrator.store.store import Store

LITELLM = "1.108.0"
CACHE = platformdirs.user_cache_path("earmark")
CONNECTIONS, STREAMS = 64, 1_000
COST = Decimal(2 * TOKENS[0] + 10 * TOKENS[1]) / 1_000_000
"""Of one call, at the listed price of the model."""
PROVIDER_KEY = "sk-not-a-real-key"
LITELLM_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "LITELLM_TELEMETRY_DISABLED": "True",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # Each of these is otherwise downloaded.
    **{f"LITELLM_LOCAL_{what}": "True" for what in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS")},
    **{f"LITELLM_LOCAL_{what}": "True" for what in ("AUTOROUTER_PRESETS", "POLICY_TEMPLATES")},
}


def installed_litellm() -> Path:
    home = CACHE / f"litellm-{LITELLM}"
    if not (home / "installed").exists():
        print(f"Installing LiteLLM {LITELLM} into {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        install = [home / "bin/python", "-m", "pip", "install", "--quiet", f"litellm[proxy]=={LITELLM}"]
        subprocess.run(install, check=True, stdout=sys.stderr)
        (home / "installed").touch()
    return home / "bin/litellm"


@contextmanager
def serving(folder: Path, *command: object, **environment: str) -> Iterator[tuple[int, psutil.Process]]:
    """Start a server with none of the caller's keys or settings, and wait until it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = folder / f"{port}.log"
    with log.open("wb") as output:
        arguments, environment = [*map(str, command), "--port", str(port)], environment | {"HOME": str(folder)}
        process = subprocess.Popen(arguments, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        else:
            sys.exit(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
        yield port, psutil.Process(process.pid)
    finally:
        process.kill()
        process.wait()


@contextmanager
def earmark(folder: Path, upstream: str, store: Store) -> Iterator[Target]:
    asyncio.run(store.set_tenant("bench", budget="10000", run_cap="1000", agent_cap="500", call_cap="1"))
    key = asyncio.run(create_key(store, "bench"))
    program = Path(sysconfig.get_path("scripts"), "earmark")
    command = (program, "gateway", "--store", folder / "gateway.db", "--openai-url", upstream)
    with serving(folder, *command, "--openai-key-variable", "UPSTREAM_KEY", UPSTREAM_KEY=PROVIDER_KEY) as (
        port,
        process,
    ):
        yield Target(port, key, process)


@contextmanager
def litellm(folder: Path, upstream: str) -> Iterator[Target]:
    """Set up as its page of production advice says."""
    key, route = f"sk-{secrets.token_hex(24)}", {"api_base": upstream, "api_key": PROVIDER_KEY}
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": {"model": f"openai/{MODEL}", **route}}],
        "general_settings": {"master_key": key, "disable_spend_logs": True, "disable_error_logs": True},
        "litellm_settings": {"telemetry": False, "set_verbose": False, "json_logs": True, "request_timeout": 600},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    options = ("--config", "litellm.yaml", "--host", "127.0.0.1", "--num_workers", "1")
    with serving(folder, installed_litellm(), *options, **LITELLM_ENVIRONMENT) as (port, process):
        yield Target(port, key, process)


def cpu_s(target: Target) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in (target.process, *target.process.children(recursive=True)))


def memory_mb(target: Target) -> float:
    return sum(each.memory_info().rss for each in (target.process, *target.process.children(recursive=True))) / 2**20


async def one_round(proxy: Target, mock: Target, seconds: float) -> dict[str, float]:
    direct = statistics.median(await hammer(mock, 1, seconds / 10))
    alone = statistics.median(await hammer(proxy, 1, seconds / 2))
    started, cpu_before = time.perf_counter(), cpu_s(proxy)
    answered = len(await hammer(proxy, CONNECTIONS, seconds))
    return {
        "requests_per_s": answered / (time.perf_counter() - started),
        "added_latency_ms": (alone - direct) * 1000,
        "cpu_ms_per_request": (cpu_s(proxy) - cpu_before) * 1000 / answered,
        "memory_mb": memory_mb(proxy),
    }


async def compare(proxies: dict[str, Target], mock: Target, rounds: int, seconds: float) -> dict[str, Any]:
    """The proxies take turns, so that a busy moment of the machine falls on both. Each figure is a median."""
    for proxy in proxies.values():
        await hammer(proxy, 1, 0.2)
        await hammer(proxy, CONNECTIONS, seconds / 2)
    taken: dict[str, list[dict[str, float]]] = {name: [] for name in proxies}
    for _ in range(rounds):
        for name, proxy in proxies.items():
            taken[name].append(await one_round(proxy, mock, seconds))
    return {
        name: {what: round(statistics.median(each[what] for each in figures), 3) for what in figures[0]}
        for name, figures in taken.items()
    }


async def hold_streams(proxy: Target) -> dict[str, float]:
    async with open_streams(proxy, STREAMS) as outcomes:
        await asyncio.sleep(2 * TICK_S)
        early = memory_mb(proxy)
        await asyncio.sleep(TICK_S * STREAM_EVENTS / 2)
        late, still_open = memory_mb(proxy), STREAMS - len(outcomes)
    return {
        "open_at_once": still_open,
        "completed": sum(outcome.is_whole for outcome in outcomes),
        "longest_delay_ms": round(1000 * (max(outcome.longest_gap_s for outcome in outcomes) - TICK_S), 1),
        "memory_mb": round(late, 1),
        "memory_growth_mb": round(late - early, 1),
    }


def measure(*, quick: bool) -> dict[str, Any]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # Not in the usual temporary folder, which may be in memory, where a commit costs nothing.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CACHE)))
        port, process = stack.enter_context(
            serving(folder, sys.executable, Path(__file__).absolute().with_name("gateway_load.py"))
        )
        mock, upstream, store = (
            Target(port, PROVIDER_KEY, process),
            f"http://127.0.0.1:{port}/v1",
            Store(folder / "gateway.db"),
        )
        ours = stack.enter_context(earmark(folder, upstream, store))
        with litellm(folder, upstream) as theirs:
            figures = uvloop.run(compare({"earmark": ours, "litellm": theirs}, mock, *((1, 2) if quick else (5, 5))))
        figures["streams"] = uvloop.run(hold_streams(ours))
        ours.process.terminate()
        ours.process.wait(60)
        figures["ledger"] = {
            "calls": ours.answered,
            "exact": asyncio.run(store.tenant("bench")).spent == ours.answered * COST,
        }
    figures["ratios"] = {what: round(value / figures["litellm"][what], 4) for what, value in figures["earmark"].items()}
    ratios, streams = figures["ratios"], figures["streams"]
    figures["targets"] = {
        "ten_times_the_requests": ratios["requests_per_s"] >= 10,
        "an_eighth_of_the_latency": ratios["added_latency_ms"] <= 1 / 8,
        "a_third_of_the_memory": ratios["memory_mb"] <= 1 / 3,
        "streams_hold_steady": streams["open_at_once"] == streams["completed"] == STREAMS
        and streams["memory_growth_mb"] <= streams["memory_mb"] / 20,
        "every_call_charged": figures["ledger"]["exact"],
    }
    return figures | {"litellm_version": LITELLM, "cores": os.cpu_count()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one short round, in place of five")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * STREAMS), hard))
    figures = measure(quick=options.quick)
    print(f"{'':26}{'Earmark':>10}{'LiteLLM':>10}{'ratio':>10}")
    for what, ratio in figures["ratios"].items():
        print(
            f"{what.replace('_', ' '):26}{figures['earmark'][what]:10.2f}{figures['litellm'][what]:10.2f}{ratio:10.3f}"
        )
    print(f"\n{STREAMS:,} streams through Earmark")
    for what, value in figures["streams"].items():
        print(f"{what.replace('_', ' '):26}{value:10}")
    print()
    for what, is_met in figures["targets"].items():
        print(f"{what.replace('_', ' '):26}{'met' if is_met else 'MISSED':>10}")
    if options.json:
        print(json.dumps(figures))
    sys.exit(not all(figures["targets"].values()))


if __name__ == "__main__":
    main()
