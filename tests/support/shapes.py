"""The shape of a JSON value."""


def key_paths(value, opaque=(), prefix=""):
    """Such as `choices[].index`. The keys under those in `opaque` are data, and are left out."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, opaque, f"{prefix}[]")}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        paths.add(path := f"{prefix}.{key}".removeprefix("."))
        if key not in opaque:
            paths |= key_paths(item, opaque, path)
    return paths
