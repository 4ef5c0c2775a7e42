"""The HTTP server: adapters for wire protocols, in front of a service that knows none of them."""
