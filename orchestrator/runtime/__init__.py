"""Branches, the attempt path, and workflows."""
