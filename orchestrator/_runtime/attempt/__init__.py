"""One request to a provider, from its bound to its settlement. Start reading at `attempt`."""
