"""A local, read-only web page over a store."""
