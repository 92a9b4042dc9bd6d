"""`earmark dashboard`"""

import asyncio
import signal
import webbrowser

import click

from earmark.orchestrator.cli.options import store_option
from earmark.orchestrator.cli.terminal import explained
from earmark.orchestrator.dashboard.server import Dashboard


@click.command()
@store_option
@click.option(
    "--port", type=click.IntRange(0, 65535), default=4100, show_default=True, metavar="N", help="0 takes a free one."
)
@click.option("--open", "opens", is_flag=True, help="Open it in your browser.")
@click.option("--prompts", is_flag=True, help="Show each run's answer, its prompts and all that the models wrote.")
def command(store: str, port: int, opens: bool, prompts: bool) -> None:
    """Serve a read-only page over a runtime's or a gateway's store, to this machine only."""
    with explained():
        asyncio.run(_serve(Dashboard(store, port=port, prompts=prompts), opens))


async def _serve(dashboard: Dashboard, opens: bool) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    async with dashboard:
        click.echo(f"The dashboard is at {dashboard.url} (Ctrl-C stops it).")
        if opens:
            await asyncio.to_thread(webbrowser.open, dashboard.url)
        await stop.wait()
