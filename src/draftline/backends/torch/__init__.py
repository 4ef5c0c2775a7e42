"""The PyTorch back end: any causal model that transformers has, on any device."""
