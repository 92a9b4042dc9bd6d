"""Money, prices and envelopes."""
