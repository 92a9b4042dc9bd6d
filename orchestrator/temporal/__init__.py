"""One run's roles, spread over many processes by Temporal."""
