"""The one step: schedule, draft, one target pass, verify, commit."""
