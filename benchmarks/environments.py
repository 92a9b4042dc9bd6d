"""Where contestants run: an environment for each peer, a fresh process for each measurement, and the machine."""

import asyncio
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import venv
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil

EARMARK = "Earmark"
SDK = "openai[aiohttp]==3.77.0"
POSTGRES = "psycopg[binary]==3.3.11"
PEERS = {
    "Agno": ("agno[sqlite,async-postgres]==3.1.10", SDK, POSTGRES),
    "pydantic-ai": ("pydantic-ai-slim[anthropic,openai]==2.85.0", SDK, "anthropic==2.25.0"),
    "openai-agents": ("openai-agents==0.30.0", SDK),
    "LangChain": (
        *("langchain==1.7.1", "langchain-openai==1.8.11", "langgraph==1.3.6", SDK),
        *("langgraph-checkpoint-sqlite==3.2.0", "langgraph-checkpoint-postgres==3.3.1", POSTGRES),
    ),
}
LITELLM = "LiteLLM"
PACKAGES = PEERS | {LITELLM: ("litellm[proxy]==1.108.0",)}
CACHE = platformdirs.user_cache_path("earmark") / "peers"
CONTESTANTS = Path(__file__).parent / "contestants"
TIMEOUT_S = 600

# A contestant sees no other variable, so none of your keys, proxies or tracing settings reach it.
INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH")
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "ANTHROPIC_API_KEY": "not-a-real-key",
    "OPENAI_API_KEY": "not-a-real-key",
}


def folder_on_disk():
    """A temporary folder. The usual one may be in memory, where a commit costs nothing."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=CACHE)


def python_for(name):
    """The interpreter that has this framework. A peer is installed on first use."""
    if name == EARMARK:
        return sys.executable
    folder, wanted = CACHE / name.lower(), " ".join(PACKAGES[name])
    python, receipt = folder / "bin" / "python", folder / "installed.txt"
    if not (python.exists() and receipt.exists() and receipt.read_text() == wanted):
        print(f"Installing {name} into {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES[name]], stdout=sys.stderr, check=True)
        receipt.write_text(wanted)
    return python


def describe(name):
    """The framework's name and installed version."""
    package = "earmark" if name == EARMARK else re.split(r"[\[=]", PACKAGES[name][0])[0]
    code = f"from importlib.metadata import version; print(version({package!r}))"
    return f"{name} {subprocess.check_output([python_for(name), '-I', '-c', code], text=True).strip()}"


async def run_contestant(name, program, *arguments, url):
    """Run a program of `contestants/` for one framework, with both SDKs aimed at `url`. Its last line is JSON."""
    environment = {key: os.environ[key] for key in INHERITED if key in os.environ} | OFFLINE
    environment |= {"ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1"}
    command = [python_for(name), CONTESTANTS / program, name.lower().replace("-", "_"), *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(
        *command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), TIMEOUT_S)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise RuntimeError(f"{name} failed at {program} {arguments}:\n{(output + errors).decode()[-4000:]}")
    return json.loads(output.splitlines()[-1])


def hardware():
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GB"
    return f"{processor}, {os.cpu_count()} cores, {memory}, {platform.system()}, Python {platform.python_version()}"
