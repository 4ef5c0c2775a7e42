"""Model specs: what a config and its tensors mean, as a list of typed blocks."""
