"""Reads prompt files for every command, in the layouts of common datasets."""
