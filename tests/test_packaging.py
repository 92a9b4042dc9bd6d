"""Installs Earmark as a user would: outside the checkout, in a fresh environment, beside openai-agents."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("EARMARK_TEST_PACKAGING"), reason="it is slow and installs packages; set EARMARK_TEST_PACKAGING"
)

ROOT = Path(__file__).parent.parent
INSTALLING = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
"""Taken before the fixtures hide the home folder and the proxies, which pip may need."""

IMPORTS = """
import pathlib, sys
import agents, earmark.agents, earmark.guards, earmark.orchestrator
assert agents.Runner and agents.Agent is not earmark.agents.Agent
for package in (earmark.agents, earmark.guards, earmark.orchestrator):
    folder = pathlib.Path(package.__file__).parent
    assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists(), folder
"""


def call(*command, cwd, env=INSTALLING):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree without its ignored files, so that no earlier build can leak into this one."""
    copy = tmp_path / "source"
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if name and (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    return copy


def wheel(source):
    call(sys.executable, "-m", "build", source, cwd=source.parent)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-verify", "-m", "Snapshot"]):
        call("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed_demo_runs_and_openai_agents_still_imports(package, source, tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    scripts = tmp_path / "venv/bin"
    call(scripts / "pip", "install", "--no-compile", package(source), cwd=tmp_path)
    shutil.rmtree(source)

    # Before anything else is installed, which could supply a dependency that Earmark forgot to declare.
    demo = json.loads(call(scripts / "earmark", "demo", "--json", cwd=tmp_path, env=os.environ))
    assert demo["simulated"] and demo["status"] == "partial"

    call(scripts / "pip", "install", "--no-compile", "openai-agents", cwd=tmp_path)
    call(scripts / "python", "-c", IMPORTS, cwd=tmp_path, env=os.environ)
