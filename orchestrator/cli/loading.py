"""Finding the user's own workflow, named as module:name."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from earmark.agents import Agent
from earmark.agents._errors import SetupError
from earmark.orchestrator import Workflow


def load_object(name: str, option: str) -> Any:
    module, colon, attribute = name.strip().rpartition(":")
    if not (module and colon and attribute):
        raise SetupError(f"{option} takes module:name, like my_team:{option.strip('-')}, not {name!r}.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:
        raise SetupError(f"{name} could not be loaded: {type(error).__name__}: {error}") from error


def load_work(name: str, model: str | None) -> Workflow[Any] | Agent[Any]:
    """A workflow or an agent, or a function or class that makes one from a model's name."""
    work = load_object(name, "--workflow")
    if callable(work):
        if model is None:
            raise SetupError(f"{name} makes a workflow from a model; name one with --model.")
        try:
            work = work(model)
        except Exception as error:
            raise SetupError(f"{name} raised {type(error).__name__}: {error}") from error
    elif model is not None and isinstance(work, Workflow | Agent) and model not in _models(work):
        raise SetupError(f"{name} names its own models; leave out --model, or make it a function of the model.")
    if not isinstance(work, Workflow | Agent):
        raise SetupError(f"{name} is a {type(work).__name__}, and not a Workflow or an agent.")
    return work


def _models(work: Workflow[Any] | Agent[Any]) -> list[object]:
    return [agent.model for agent in ([work] if isinstance(work, Agent) else work.agents)]
