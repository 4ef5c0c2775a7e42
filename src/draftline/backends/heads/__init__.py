"""Draft heads, read for both back ends with the native one's config and tensor readers."""
