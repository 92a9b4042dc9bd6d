"""The tree of branches in one run: their settings, their money and their lifetimes."""
