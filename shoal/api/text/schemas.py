"""JSON schemas as clients write them: the types that they allow, and the part of them that a grammar can enforce."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn
from urllib.parse import unquote

from shoal.api.text.grammar_checks import can_enforce_on_strings, matches_pattern, pattern_allows_others, schema_error
from shoal.errors import RequestError

Schema = Mapping[str, Any]
_Node = dict[str, Any]

_JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    list: "array",
    type(None): "null",
}

# The keywords that hold further schemas: by name, or as one schema or a list of them.
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")

# llguidance cannot enforce these.
_NEVER_ENFORCED = frozenset(
    {
        *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
        *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
        *("not", "if", "then", "else", "contentSchema", "$dynamicRef", "$recursiveRef"),
    }
)
# It enforces these in most schemas. Each has the words of its error for the others.
_MOSTLY_ENFORCED = {
    "oneOf": "oneOf",
    "minProperties": "min/maxProperties",
    "maxProperties": "min/maxProperties",
    "multipleOf": "multipleOf",
    "patternProperties": "regex",
}


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "array")


def resolve(schema: Any, root: Schema) -> Schema:
    """A schema with its own `$ref`, or an `allOf` of one schema, replaced by what that stands for."""
    seen = set()
    while isinstance(schema, Mapping):
        if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
            seen.add(reference)
            keyword, target = "$ref", _follow(reference, root)
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            keyword, target = "allOf", parts[0]
        else:
            return schema
        rest = {key: value for key, value in schema.items() if key != keyword}
        schema = {**target, **rest} if isinstance(target, Mapping) else rest
    return {}


def _follow(reference: str, root: Schema) -> Any:
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        steps = {str(i): item for i, item in enumerate(target)} if isinstance(target, list) else target
        target = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, Mapping) else None
    return target


def standalone(schema: Schema, root: Schema) -> _Node:
    """A part of `root` as a document of its own, with only those definitions that its references lead to."""

    def copy(given: Any) -> Any:
        if isinstance(given, Mapping):
            given = {key: value for key, value in given.items() if key not in ("$defs", "definitions", "$id")}
        pending.append(copied := json.loads(json.dumps(given)))
        return copied

    pending: list[Any] = []
    names: dict[str, str] = {}  # in `definitions`, by the reference in `root`
    document, definitions = copy(schema), {}
    while pending:
        for node in nodes(pending.pop()):
            if (reference := str(node.get("$ref"))).startswith("#"):
                if reference not in names:
                    names[reference] = name = str(len(names))
                    definitions[name] = copy(_follow(reference, root))
                node["$ref"] = f"#/$defs/{names[reference]}"
    return {**document, "$defs": definitions} if definitions else dict(schema)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value must fit one, each with a single `type`. A `const` becomes an `enum`."""
    found: list[Schema] = []
    pending, seen = [schema], set()
    while pending:
        given = pending.pop()
        if id(given) in seen:  # references may form a cycle
            continue
        seen.add(id(given))
        node = resolve(given, root)
        values = [node["const"]] if "const" in node else node.get("enum")
        if isinstance(options := node.get("anyOf") or node.get("oneOf"), list) and "type" not in node:
            pending += reversed(options)
        elif isinstance(values, list):
            for kind in dict.fromkeys(map(json_type, values)):
                found.append({"type": kind, "enum": [value for value in values if json_type(value) == kind]})
        else:
            declared = node.get("type", [*_JSON_TYPES.values()])
            kinds = declared if isinstance(declared, list) else [declared]
            keywords = {key: value for key, value in node.items() if key != "enum"}  # any enum here is malformed
            found += [keywords | {"type": kind} for kind in kinds if isinstance(kind, str)]
        if node.get("nullable") is True:
            found.append({"type": "null"})
    return found


def property_schema(parameters: Schema, key: str) -> Any:
    """The schema of one of a function's arguments. It is empty if nothing is known of that."""
    options = alternatives(parameters, parameters)
    for option in options:
        if isinstance(properties := option.get("properties"), Mapping) and key in properties:
            return properties[key]
    return options[0].get("additionalProperties", {}) if options else {}


def nodes(schema: Any) -> Iterator[_Node]:
    """A schema and all the schemas inside it. Each may be changed in place before the next is asked for."""
    if isinstance(schema, list):
        for item in schema:
            yield from nodes(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword in _SUBSCHEMAS:
            yield from nodes(schema.get(keyword))
        for keyword in _SCHEMA_MAPS:
            yield from nodes([*named.values()] if isinstance(named := schema.get(keyword), dict) else None)


def refuse_unenforced(subject: str, keyword: str) -> NoReturn:
    raise RequestError(
        f"{subject} is strict, but its {keyword:.200} cannot be enforced: remove that, or turn strict off"
    )


def enforceable(given: Schema, *, strict: bool, subject: str) -> _Node:
    """A copy of a schema without the keywords that llguidance cannot enforce. A malformed schema stays malformed.

    If it is `strict`, such a keyword raises RequestError instead, whose message calls the schema `subject`.
    """
    schema: _Node = json.loads(json.dumps(given))
    for node in nodes(schema):
        _simplify(node, schema)
    if strict and not schema_error(schema):
        return schema
    for keyword in _drop_unenforced(schema):
        if strict:
            refuse_unenforced(subject, keyword)
    return schema


def _drop_unenforced(schema: _Node) -> Iterator[str]:
    """Remove the keywords that llguidance cannot enforce, and yield a description of each."""
    for node in nodes(schema):
        for keyword in [keyword for keyword in node if keyword in _NEVER_ENFORCED]:
            del node[keyword]
            yield f"keyword {keyword}"
        for keyword in ("format", "pattern") if "string" in str(node.get("type", "string")) else ():
            if isinstance(value := node.get(keyword), str) and not can_enforce_on_strings(keyword, value):
                del node[keyword]
                yield f"{keyword} {value!r}"
    for _ in _MOSTLY_ENFORCED:  # llguidance reports one fault at a time
        present = [keyword for keyword in _MOSTLY_ENFORCED if any(keyword in node for node in nodes(schema))]
        error = (schema_error(schema) or "") if present else ""
        if not (blamed := [keyword for keyword in present if _MOSTLY_ENFORCED[keyword] in error]):
            return
        for node in nodes(schema):
            if blamed[0] in node:
                _give_up(node, blamed[0])
        yield f"keyword {blamed[0]}"


def _give_up(node: _Node, keyword: str) -> None:
    value = node.pop(keyword)
    if keyword == "oneOf" and "anyOf" not in node:
        node["anyOf"] = value
    elif keyword == "patternProperties" and isinstance(value, dict) and value:
        others = node.get("additionalProperties", True)
        node["additionalProperties"] = {"anyOf": [*value.values(), *([others] if others else [])]}


def _simplify(node: _Node, root: Schema) -> None:
    """Rewrite keywords that llguidance lacks into ones that it has, where that allows nothing more."""
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if "discriminator" in node and "oneOf" in node and "anyOf" not in node:  # its options exclude each other
        node["anyOf"] = node.pop("oneOf")
    if "propertyNames" in node and "patternProperties" not in node:
        _list_property_names(node, root)
    if isinstance(node.get("patternProperties"), dict) and isinstance(node.get("properties", {}), dict):
        _drop_used_patterns(node)


def _list_property_names(node: _Node, root: Schema) -> None:
    """Replace a `propertyNames` that allows every name, or that lists the names."""
    names = {k: v for k, v in resolve(node["propertyNames"], root).items() if k not in ("title", "description")}
    if names in ({}, {"type": "string"}) and node["propertyNames"] is not False:
        del node["propertyNames"]
    elif isinstance(names.get("enum"), list) and "properties" not in node:
        values = node.get("additionalProperties", True)
        node |= {"properties": {str(name): values for name in names["enum"]}, "additionalProperties": False}
        del node["propertyNames"]


def _drop_used_patterns(node: _Node) -> None:
    """Fold into `properties` each key pattern that matches only declared keys.

    llguidance would allow a comma for a further key of that pattern, and then find that there is none.
    """
    properties, required = node.get("properties", {}), node.get("required")
    declared = [
        *properties,
        *(name for name in (required if isinstance(required, list) else ()) if isinstance(name, str)),
    ]
    for pattern, schema in list(node["patternProperties"].items()):
        if declared and not pattern_allows_others(pattern, declared):
            for name in matches_pattern(pattern, declared):
                properties[name] = {"allOf": [properties.get(name, True), schema]}
            node["properties"] = properties
            del node["patternProperties"][pattern]
    if not node["patternProperties"]:
        del node["patternProperties"]
