"""One run's roles, spread over many processes by Temporal."""

from importlib.util import find_spec

from earmark.agents._errors import SetupError

if find_spec("temporalio") is None:
    raise SetupError("Running on Temporal needs the temporal extra: pip install 'earmark[temporal]'.")

from earmark.orchestrator._runtime.handle import RunHandle
from earmark.orchestrator.temporal._cluster import Cluster, SubmitOptions

__all__ = ["Cluster", "RunHandle", "SubmitOptions"]
