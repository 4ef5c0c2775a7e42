"""OpenAI's API over HTTP: a front that speaks HTTP, and a service that answers requests."""
