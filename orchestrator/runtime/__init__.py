"""The runtime and its branches, over four layers: `talk`, `call`, `tree` and `resume`."""
