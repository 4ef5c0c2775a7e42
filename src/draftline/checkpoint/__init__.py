"""A model's files: the Checkpoint protocol, and one implementation for each file format."""
