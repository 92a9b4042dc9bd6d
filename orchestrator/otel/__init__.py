"""OpenTelemetry spans and metrics, under the GenAI semantic conventions."""

try:
    import opentelemetry.trace  # noqa: F401
except ImportError as error:
    raise ImportError("Tracing needs opentelemetry-api; install it with `pip install 'earmark[otel]'`.") from error

from earmark.orchestrator.otel._listener import OpenTelemetry

__all__ = ["OpenTelemetry"]
