"""Draft heads, read once for both back ends."""
