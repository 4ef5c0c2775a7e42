"""Rewrites the parts of a JSON schema that llguidance lacks, which pydantic often writes.

Each rewrite allows only values that the original does. A keyword with no such rewrite is dropped
and reported. Any other that llguidance lacks is left for it to refuse by name.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from draftline.errors import UsageError
from draftline.text.formats.rules import is_regular

Schema = dict[str, Any]

_MAX_VISITS = 100_000  # references can make the work quadratic in a schema's length
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = frozenset({"type", "title", "description", "default", "examples", "$comment"})

_BUILT_IN_FORMATS = frozenset(
    {"date", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
)
_ANY_TEXT_FORMATS = frozenset({"binary", "password", "path"})
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^(X{4})*(X{2}==|X{3}=)?$"
_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)},
    # llguidance allows a leap second in any minute, and few parsers take one.
    **{name: {"format": name, "pattern": ":[0-9]{2}:[0-5]"} for name in ("date-time", "time")},
    "base64": {"pattern": _BASE64.replace("X", "[A-Za-z0-9+/]")},
    "base64url": {"pattern": _BASE64.replace("X", "[A-Za-z0-9_-]")},
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    **{name: {"format": "uri"} for name in ("iri", "iri-reference", "uri-reference")},
}
# Some releases of pydantic begin a Decimal's pattern with this lookahead.
_DECIMAL_START = r"^(?!^[-+.]*$)[+-]?0*"


class Rewrite:
    """Changes `schema` in place."""

    def __init__(self, schema: Schema) -> None:
        self._root, self._visits = schema, 0
        self.unenforced: set[str] = set()
        nodes = list(_subschemas(schema))
        for node in nodes:  # first, as it reads other nodes and must find them unchanged
            self._property_names(node)
        for node in nodes:
            self._tagged_union(node)
            self._string(node)
            if node.pop("uniqueItems", False) and node.get("maxItems") not in (0, 1):
                self.unenforced.add("uniqueItems")
        self.has_one_of = any("oneOf" in node for node in nodes)

    def _string(self, node: Schema) -> None:
        if node.pop("contentSchema", None):
            self.unenforced.add("contentSchema")
        if str(node.get("pattern")).startswith(_DECIMAL_START):
            if node["pattern"] != _DECIMAL_START + r"\d*\.?\d*$":
                self.unenforced.add("the pattern that limits a decimal's digits")
            node["pattern"] = r"^-?[0-9]+(\.[0-9]+)?$"
        if isinstance(node.get("pattern"), str) and not is_regular(node["pattern"]):
            del node["pattern"]
            self.unenforced.add("pattern")
        name, kinds = node.get("format"), _as_list(node.get("type", "string"))
        if not isinstance(name, str) or name in _BUILT_IN_FORMATS or "string" not in kinds:
            return
        del node["format"]
        if name in _FORMATS:
            node["allOf"] = [*_as_list(node.get("allOf", [])), _FORMATS[name]]
        elif name not in _ANY_TEXT_FORMATS:
            self.unenforced.add(f"format {name:.40}")

    def _property_names(self, node: Schema) -> None:
        """A list of names becomes `properties`, and a rule for them `patternProperties`."""
        if "propertyNames" not in node:
            return
        rule = self._resolve(node.pop("propertyNames"))
        if rule is True or (isinstance(rule, dict) and rule.keys() <= _ANNOTATIONS):
            return
        known, values = node.get("properties", {}), node.get("additionalProperties", True)
        if not isinstance(rule, dict) or not isinstance(known, dict) or "patternProperties" in node:
            self.unenforced.add("propertyNames")
        elif names := _constants(rule):
            self._visit(len(names))
            # The keys of an IntEnum are listed as numbers.
            names = [name if isinstance(name, str) else str(name).lower() for name in names]
            values = self._shared(values)
            properties = {name: known.get(name, values) for name in names}
            node |= {"properties": properties, "additionalProperties": False}
            # llguidance cannot count optional properties.
            if node.get("minProperties") not in (None, 0, 1):
                self.unenforced.add("minProperties")
                node["minProperties"] = 1
            if isinstance(most := node.pop("maxProperties", None), int) and most < len(names):
                self.unenforced.add("maxProperties")
        elif not known and (pattern := _pattern_for(rule)):
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        else:
            self.unenforced.add("propertyNames")

    def _tagged_union(self, node: Schema) -> None:
        """Once each branch must have a tag of its own, `oneOf` is the same as `anyOf`. A tag with a
        default is optional in the schema, though pydantic cannot choose a branch without it."""
        discriminator = node.pop("discriminator", None)
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not isinstance(tag, str) or not isinstance(node.get("oneOf"), list) or "anyOf" in node:
            return
        models, branch_of = list[Schema](), dict[str, int]()
        for index, branch in enumerate(node["oneOf"]):
            for model in self._alternatives(branch):
                properties = model.get("properties") if isinstance(model, dict) else None
                values = isinstance(properties, dict) and _constants(
                    self._resolve(properties.get(tag))
                )
                if not values or any(
                    branch_of.setdefault(repr(value), index) != index for value in values
                ):
                    return
                self._visit(len(values) + len(_as_list(model.get("required"))))
                models.append(model)
        for model in models:
            if tag not in (required := _as_list(model.get("required", []))):
                model["required"] = [*required, tag]
        node["anyOf"] = node.pop("oneOf")

    def _alternatives(self, node: Any) -> Iterator[Any]:
        """A branch may be a union itself."""
        node = self._resolve(node)
        if isinstance(node, dict) and (branches := node.get("oneOf") or node.get("anyOf")):
            for branch in _as_list(branches):
                yield from self._alternatives(branch)
        else:
            yield node

    def _resolve(self, node: Any) -> Any:
        """What a bare `$ref` into this schema points to. Any other node is returned as it is."""
        self._visit(1)
        if not isinstance(node, dict) or node.keys() - _ANNOTATIONS != {"$ref"}:
            return node
        start, *path = unquote(str(node["$ref"])).split("/")
        found: Any = self._root if start == "#" else None
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        return node if found is None else found

    def _shared(self, node: Any) -> Any:
        """A reference to it, so that using it many times does not multiply the schema's length."""
        definitions = self._root.setdefault("$defs", {}) if isinstance(node, dict) else None
        if not isinstance(definitions, dict):
            return node
        name = f"values{len(definitions)}"
        while name in definitions:
            name += "_"
        definitions[name] = node
        return {"$ref": f"#/$defs/{name}"}

    def _visit(self, count: int) -> None:
        self._visits += count
        if self._visits > _MAX_VISITS:
            raise UsageError("the schema is too large to be enforced; simplify it")


def _subschemas(root: Schema) -> Iterator[Schema]:
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            for key, value in node.items():
                if key in _HOLD_SCHEMAS:
                    pending += _as_list(value)
                elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                    pending += value.values()


def _constants(rule: Any) -> list[Any]:
    """The values that it lists, if it says nothing else."""
    keywords = rule.keys() - _ANNOTATIONS if isinstance(rule, dict) else None
    if keywords == {"const"}:
        return [rule["const"]]
    return _as_list(rule["enum"]) if keywords == {"enum"} else []


def _pattern_for(rule: Schema) -> str | None:
    keywords = rule.keys() - _ANNOTATIONS
    if keywords <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
    if keywords == {"format"}:
        name = str(rule["format"])
        if name == "uuid":
            return _UUID % "[1-8]"
        return _pattern_for(_FORMATS[name]) if "pattern" in _FORMATS.get(name, ()) else None
    return str(rule["pattern"]) if keywords == {"pattern"} else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
