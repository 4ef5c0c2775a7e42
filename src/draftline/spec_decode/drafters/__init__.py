"""The Drafter protocol, and one file for each way of drafting."""
