"""What a run writes to its store as it goes, and finds there when it is resumed."""
