"""Where the money went, and where it would go."""
