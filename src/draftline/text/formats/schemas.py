"""What a syntax needs to know of a JSON schema, where its values are not written as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")

_OF_ANY_TYPE = {"enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_OF_ONE_TYPE = {
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"},
}
_MAX_BRANCHES, _MAX_HOPS = 256, 32
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


def resolved(schema: object, root: Schema) -> Schema:
    """Follows references, and an `allOf` of one, and keeps the keywords that stand beside them."""
    own = dict(schema) if isinstance(schema, Mapping) else {}
    for _ in range(_MAX_HOPS):
        if isinstance(parts := own.get("allOf"), list) and len(parts) == 1:
            keyword, target = "allOf", parts[0]
        else:
            keyword, target = "$ref", _pointed_to(own.get("$ref"), root)
        if not isinstance(target, Mapping):
            break
        del own[keyword]
        own = {**target, **own}
    return own


def _pointed_to(reference: object, root: Schema) -> object:
    start, *path = unquote(str(reference)).split("/")
    found: object = root if start == "#" else None
    for step in path:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def branches(schema: object, root: Schema) -> list[Schema]:
    """Returns alternatives that each have one type, or none if the schema gives none."""
    found, pending = list[Schema](), [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return found
        own = resolved(pending.pop(), root)
        union = next((key for key in ("anyOf", "oneOf") if isinstance(own.get(key), list)), None)
        if union:
            shared = {key: value for key, value in own.items() if key != union}
            pending += ({**shared, **resolved(option, root)} for option in reversed(own[union]))
        else:
            found += _by_type(own)
    return [resolved(schema, root)]  # it refers to itself, or is too large to take apart


def _by_type(schema: Schema) -> Iterator[Schema]:
    given = schema.get("type", [])
    names = [
        name
        for name in (given if isinstance(given, list) else [given])
        if name in (*TYPES, "integer")
    ]
    if values := choices(schema):
        rest = {key: value for key, value in schema.items() if key != "const"}
        for name in dict.fromkeys(map(type_of, values)):
            own = [value for value in values if type_of(value) == name]
            if not names or name in names or (name == "integer" and "number" in names):
                yield {**rest, "type": name, "enum": own}
    else:
        yield from ({**schema, "type": name} for name in names) if names else [schema]


def constraints(schema: Schema) -> set[str]:
    """Those of a branch's keywords that bear on a string, an array or an object of its type."""
    keywords = _OF_ANY_TYPE | _OF_ONE_TYPE.get(str(schema.get("type")), set())
    return {key for key in schema.keys() & keywords if (key, schema[key]) != ("uniqueItems", False)}


def choices(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def type_of(value: object) -> str:
    return "null" if value is None else _TYPE_NAMES.get(type(value), "object")


def properties(schema: Schema) -> dict[str, object]:
    """Those that an object's schema lists or requires."""
    listed = schema.get("properties")
    known = dict(listed) if isinstance(listed, Mapping) else {}
    others = schema.get("additionalProperties", {})
    return known | {name: others for name in required(schema) if name not in known}


def required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def argument_branches(key: str, root: Schema) -> list[Schema]:
    """The alternatives for one argument of a function."""
    objects = branches(root, root)
    listed = [own[key] for own in map(properties, objects) if key in own]
    others = (own.get("additionalProperties") for own in objects)
    return [branch for schema in listed or others for branch in branches(schema, root)]
