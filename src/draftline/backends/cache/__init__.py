"""What models have computed from a text, and the index through which later requests reuse it."""
