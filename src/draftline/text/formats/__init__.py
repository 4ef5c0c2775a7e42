"""How each family writes its reasoning and its tool calls."""
