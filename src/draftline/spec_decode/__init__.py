"""Speculative decoding: the drafters, the draft tree, and the planner that sizes it."""
