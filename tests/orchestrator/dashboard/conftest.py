import shutil
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest

from earmark.orchestrator._dashboard.server import Dashboard


@pytest.fixture(scope="session")
def week(tmp_path_factory):
    """The path of a store that holds a simulated week."""
    path = tmp_path_factory.mktemp("week") / "week.db"
    command = "from earmark.orchestrator.cli import main; main()"
    subprocess.run([sys.executable, "-c", command, "demo", "--week", "--runs", "60", "--store", path], check=True)
    return path


@pytest.fixture
async def dashboard():
    """Start one over a store, and give a function from a page's path to its address with the token."""
    async with AsyncExitStack() as stack:

        async def start(store, **options):
            origin, _, token = (await stack.enter_async_context(Dashboard(store, **options))).url.partition("/?")
            return lambda path="/": f"{origin}{path}{'&' if '?' in path else '?'}{token}"

        yield start


@pytest.fixture
async def page():
    """A page of real Chromium, which can reach only loopback. Any error in its console fails the test."""
    playwright = pytest.importorskip("playwright.async_api", reason="Install playwright to test in a browser.")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Install Chromium to test in a browser.")
    playwright.expect.set_options(timeout=30_000)
    async with playwright.async_playwright() as driver:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await driver.chromium.launch(executable_path=chromium, args=[loopback_only, "--no-proxy-server"])
        page = await browser.new_page()
        page.errors, page.fetched = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda message: page.errors.append(message.text) if message.type == "error" else None)
        page.on("request", lambda request: page.fetched.append(request.url))
        yield page
        await browser.close()
    # A live page goes on asking while its server is being torn down.
    assert [error for error in page.errors if "ERR_CONNECTION_REFUSED" not in str(error)] == []
