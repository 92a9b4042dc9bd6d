"""The tree of branches in one run: their money, their turns and their lifetimes."""
