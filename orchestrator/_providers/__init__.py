"""Reaching models: which client, at what price, how fast, and what a failure means for the bill."""
