"""Following a run on Temporal from a terminal. What it shows is read from the store."""

import asyncio
import sys
from typing import Any

import click
from rich.live import Live

from earmark.agents import Approval
from earmark.orchestrator import Envelope, Runtime, Store
from earmark.orchestrator.cli.receipt import EXIT_CODES, INTERRUPTED
from earmark.orchestrator.cli.terminal import console, on_interrupt
from earmark.orchestrator.cli.tree import Tree
from earmark.orchestrator.cli.watch import TerminalApprover, Watched
from earmark.orchestrator.temporal import Cluster, RunHandle

_FRAME_S = 0.5
_BRANCHES = "SELECT path, share, spent, calls, reason FROM branches WHERE run = ? AND tenant = ? ORDER BY opened, path"


async def watch_remote(
    given: dict[str, Any], store: Store, work: Any, task: str, envelope: Envelope, options: dict[str, Any]
) -> Watched:
    async with Cluster(given["temporal"], Runtime(store=store), work, queue=given["queue"]) as cluster:
        if not await cluster.has_workers():
            click.echo(f"No `earmark worker` is on the queue {cluster.queue} yet; the run waits for one.", err=True)
        handle, interrupted = await cluster.submit(task, envelope, **options), asyncio.Event()
        live = Live(console=console(stderr=True), transient=True, auto_refresh=False)
        showing = asyncio.create_task(_show(handle, store, options["tenant"] or "", envelope, live))
        ending, stopping = asyncio.create_task(handle.result()), asyncio.create_task(interrupted.wait())
        try:
            with on_interrupt(interrupted.set):
                await asyncio.wait([ending, stopping], return_when=asyncio.FIRST_COMPLETED)
            if interrupted.is_set():
                await handle.cancel()
            result = await ending
        finally:
            showing.cancel()
            stopping.cancel()
            live.stop()
    tree = Tree()
    tree.complete(result)
    return Watched(result, tree, INTERRUPTED if interrupted.is_set() else EXIT_CODES[result.status])


async def _show(handle: RunHandle[Any], store: Store, tenant: str, envelope: Envelope, live: Live) -> None:
    approver = TerminalApprover(live)
    if live.console.is_terminal:
        live.start()
    while live.is_started or sys.stdin.isatty():
        branches = await store._backend.apply(lambda db, _: db.run(_BRANCHES, handle.run_id, tenant))
        live.update(Tree.of_totals(envelope.total, branches), refresh=live.is_started)
        for need in await handle.waiting() if sys.stdin.isatty() else ():
            if isinstance(need, Approval):
                await handle.decide(need.id, await approver(need))
        await asyncio.sleep(_FRAME_S)
