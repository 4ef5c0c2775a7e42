"""Deciding how much to draft. `docs/planner.md` gives the equations."""
