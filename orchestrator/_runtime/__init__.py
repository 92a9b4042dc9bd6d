"""Runs. docs/architecture.md follows one call through these folders."""
