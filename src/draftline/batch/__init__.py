"""Answers a file of prompts into a file of results, and goes on where it was stopped."""
