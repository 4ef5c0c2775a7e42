"""Trains draft heads and draft models on a target's own answers. It needs PyTorch."""
