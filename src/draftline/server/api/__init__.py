"""One adapter for each wire protocol: from a body to a ServiceRequest, and from events to JSON."""
