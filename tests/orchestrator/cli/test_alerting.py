import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import click
import pytest
from click.testing import CliRunner

from earmark.orchestrator import Runtime, Store
from earmark.orchestrator.cli.alerting import alert_listeners, alert_options, with_alerts
from earmark.orchestrator.cli.terminal import explained


@click.command()
@alert_options
def spend(alert_webhook, alert_at):
    """Spend nine tenths of a tenant's budget."""

    async def work():
        await store.set_tenant("acme", budget=10)
        async with Runtime(store=store, listeners=alerts).envelope(9, tenant="acme") as run:
            await run.pay("search", 9, lambda: asyncio.sleep(0))

    with explained():
        alerts = alert_listeners(store := Store(":memory:"), alert_webhook, alert_at)
        asyncio.run(with_alerts(alerts, work()))


@pytest.fixture
def hook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.texts, server.status = [], 200
        monkeypatch.setenv("EARMARK_ALERT_WEBHOOK", f"http://127.0.0.1:{server.server_port}/hunter2")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "reached"),
    [
        ([], ["80%"]),
        (["--alert-at", "50%, 72.5%,95"], ["50%", "72.5%"]),
        (["--alert-at=90", "--alert-at=5"], ["5%", "90%"]),
    ],
)
def test_alerts_go_to_the_webhook_in_the_environment(hook, arguments, reached):
    assert CliRunner().invoke(spend, arguments).exit_code == 0
    assert [text.split()[3] for text in hook.texts] == reached


def test_a_failure_is_said_on_stderr_without_the_url_and_fails_nothing(hook):
    hook.status = 403
    outcome = CliRunner().invoke(spend)
    assert outcome.exit_code == 0 and "status 403" in outcome.stderr and "hunter2" not in outcome.output


@pytest.mark.parametrize(
    ("at", "said"), [("0.8", "80% or 0.8%"), ("72,5%", "rising"), ("0", "above zero"), ("120%", "to 100")]
)
def test_unclear_fractions_are_refused(hook, at, said):
    outcome = CliRunner().invoke(spend, ["--alert-at", at])
    assert outcome.exit_code == 2 and said in outcome.stderr


def test_alerts_are_off_without_a_webhook(monkeypatch):
    monkeypatch.delenv("EARMARK_ALERT_WEBHOOK", raising=False)
    assert CliRunner().invoke(spend).exit_code == 0
    assert "EARMARK_ALERT_WEBHOOK" in CliRunner().invoke(spend, ["--alert-at", "50%"]).stderr
