"""What a syntax needs to know of a JSON schema, where its values are not written as JSON."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any
from urllib.parse import unquote

from pydantic_core import SchemaError, SchemaValidator, core_schema

Schema = Mapping[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")

_OF_ANY_TYPE = {"enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_OF_ONE_TYPE = {
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"},
}
_KEYWORDS = _OF_ANY_TYPE.union(*_OF_ONE_TYPE.values(), {"type", "minimum", "maximum", "multipleOf"})
_MAX_BRANCHES, _MAX_HOPS = 1024, 32
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


def resolved(schema: object, root: Schema) -> Schema:
    """Follows references and merges an `allOf`, unless their keywords conflict."""
    own: Schema = schema if isinstance(schema, Mapping) else {}
    for _ in range(_MAX_HOPS):
        rest = dict(own)
        if isinstance(target := _pointed_to(rest.get("$ref"), root), Mapping):
            del rest["$ref"]
        elif isinstance(parts := rest.pop("allOf", None), list) and parts:
            target, others = parts[0], parts[1:]
            if not isinstance(target, Mapping):
                break
            inner = target["allOf"] if isinstance(target.get("allOf"), list) else []
            target = {**target, "allOf": [*inner, *others]} if others else target
        else:
            break
        if (merged := _merged(rest, target)) is None:
            break
        own = merged
    return own


def _merged(first: Schema, second: Schema) -> Schema | None:
    """Returns a schema for what both allow, or None if that takes more than joining them."""
    both = {**second, **first}
    for key in first.keys() & second.keys() & _KEYWORDS:
        ours, theirs = first[key], second[key]
        if key in ("required", "allOf") and isinstance(ours, list) and isinstance(theirs, list):
            both[key] = [*ours, *theirs]
        elif key == "properties" and isinstance(ours, dict) and isinstance(theirs, dict):
            shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs}
            both[key] = ours | theirs | shared
        elif ours != theirs:
            return None
    return both


def standalone(schema: object, root: Schema) -> Schema:
    """Returns a copy of a part of `root`, with all that it refers to as definitions of its own."""
    names, definitions = dict[str, str](), dict[str, object]()

    def copied(node: object) -> Any:
        if not isinstance(node, Mapping):
            return [*map(copied, node)] if isinstance(node, list) else node
        own = {key: copied(value) for key, value in node.items() if key != "$defs"}
        if (target := _pointed_to(reference := node.get("$ref"), root)) is not None:
            if reference not in names:
                names[str(reference)] = name = f"part{len(names)}"
                definitions[name] = copied(target)
            own["$ref"] = f"#/$defs/{names[str(reference)]}"
        return own

    own: Schema = copied(schema if isinstance(schema, Mapping) else {})
    return {**own, "$defs": definitions} if definitions else own


def _pointed_to(reference: object, root: Schema) -> object:
    start, *path = unquote(str(reference)).split("/")
    found: object = root if start == "#" else None
    for step in path:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = dict(zip(map(str, count()), found, strict=False))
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
            options = (resolved(option, root) for option in reversed(own[union]))
            pending += (_merged(shared, option) or {**shared, **option} for option in options)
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


def takes_string(branch: Schema, text: str) -> bool:
    low, high = branch.get("minLength"), branch.get("maxLength")
    return (
        branch.get("type") == "string"
        and text in (choices(branch) or [text])
        and not (isinstance(low, int) and len(text) < low)
        and not (isinstance(high, int) and len(text) > high)
        and ("pattern" not in branch or matcher(branch["pattern"])(text))
    )


def matcher(pattern: object) -> Callable[[str], bool]:
    """Rust's regex is llguidance's dialect, and takes linear time. If it fails, all matches."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=str(pattern))).isinstance_python
    except SchemaError:
        return lambda text: True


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
