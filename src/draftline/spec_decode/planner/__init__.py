"""Deciding what to draft: candidates, their chances, what passes cost, and the policies."""
