import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from earmark.agents import Agent
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import ScriptedModel

SHOW = ["show", "run_1", "--store", "x.db"]
EARMARK = [sys.executable, "-c", "from earmark.orchestrator.cli import main; main()"]


@pytest.fixture(autouse=True)
def stores(earmark):
    for store in ("x.db", "other.db"):
        Runtime(store=store).run_sync(Agent(ScriptedModel("private answer")), "Go.", "1", run_id="run_1")
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def mode(name):
    return stat.S_IMODE(Path(name).stat().st_mode)


@pytest.mark.parametrize(
    "name",
    [
        *("x.db", "./folder/../x.db", "symbolic.html", "hard.html", "here/x.db", "other.db"),
        *("x.db-wal", "x.db-shm", "x.db-journal", "x.db-WAL", "here/x.db-wal", "to-log.html", "other.db-wal"),
        *("notes.txt", "index.html", "folder", "loop.html"),
    ],
)
def test_html_is_never_written_over_a_store_or_another_file(earmark, name):
    Path("folder").mkdir()
    Path("notes.txt").write_text("My notes.")
    Path("index.html").write_text("<!doctype html>\n<title>Notes · Earmark</title>", encoding="utf-8")
    Path("hard.html").hardlink_to("x.db")
    links = {"symbolic.html": "x.db", "to-log.html": "x.db-journal", "here": ".", "loop.html": "loop.html"}
    for link, target in links.items():
        Path(link).symlink_to(target)
    files = [Path(each) for each in ("x.db", "other.db", "notes.txt", "index.html")]
    before = [file.read_bytes() for file in files]
    outcome = earmark(*SHOW, "--html", name)
    assert outcome.exit_code == 2 and "give --html another name" in outcome.stderr
    assert [file.read_bytes() for file in files] == before and not Path("x.db-journal").exists()
    assert earmark(*SHOW, "--json").json["run"]["status"] == "complete"


def test_an_earlier_page_is_replaced_and_one_with_prompts_is_private(earmark):
    Path("page.html").touch()
    Path("link.html").symlink_to("page.html")
    assert earmark(*SHOW, "--html", "page.html").exit_code == 0 and mode("page.html") == 0o644
    with Path("page.html").open("rb") as opened_earlier:
        assert earmark(*SHOW, "--prompts", "--html", "link.html").exit_code == 0
        assert b"private answer" not in opened_earlier.read()
    assert b"private answer" in Path("page.html").read_bytes() and mode("page.html") == 0o600
    assert earmark(*SHOW, "--prompts", "--html", "new.html").exit_code == 0 and mode("new.html") == 0o600
    assert Path("link.html").is_symlink() and not list(Path().glob(".*"))


@pytest.mark.parametrize("form", ["--html", "--json"])
def test_prompts_that_the_shell_redirects_to_a_file_are_private(form):
    with Path("out").open("wb") as out:
        subprocess.run([*EARMARK, *SHOW, "--prompts", form], stdout=out, check=True)
    assert b"private answer" in Path("out").read_bytes() and mode("out") == 0o600


def test_html_can_go_to_a_pipe_by_its_name():
    assert subprocess.check_output([*EARMARK, *SHOW, "--html", "/dev/stdout"]).startswith(b"<!doctype html>")
