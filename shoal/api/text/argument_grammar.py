"""The grammar of one function's arguments, in each of the syntaxes that models write them in."""

from collections.abc import Callable, Mapping
from typing import Any

from shoal.api.text.formats import Arguments, JsonArguments, KeywordArguments, TaggedArguments, to_json
from shoal.api.text.grammar_checks import schema_error
from shoal.api.text.lark import ANY_TEXT, LarkGrammar
from shoal.api.text.schemas import Schema, alternatives, enforceable, refuse_unenforced, resolve, standalone
from shoal.errors import RequestError

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_KEY = r"/[a-zA-Z_][a-zA-Z0-9_]*/"
# llguidance enforces these in JSON, but nothing does in the parts of a call that are not JSON.
_JSON_ONLY = {
    "object": ("allOf", "anyOf", "oneOf", "enum", "patternProperties", "minProperties", "maxProperties"),
    "array": ("allOf", "anyOf", "oneOf", "prefixItems"),
    "string": ("allOf", "anyOf", "oneOf", "format"),
}


def function_schema(function: Mapping[str, Any]) -> Schema:
    """The schema of a function's arguments, without the keywords that cannot be enforced."""
    given = {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
    return enforceable(given, strict=bool(function.get("strict")), subject=f"the tool {function['name']!r:.100}")


def refuse_if_malformed(function: Mapping[str, Any]) -> None:
    """Raise RequestError, with the tool's name, if llguidance cannot compile its schema."""
    if error := schema_error(function_schema(function)):
        raise RequestError(
            f"the grammar is not valid: the parameters of the tool {function['name']!r:.100}: {error:.500}"
        )


class ArgumentGrammar:
    """Adds to `lark` the rules for one function's arguments."""

    def __init__(self, lark: LarkGrammar, function: Mapping[str, Any]) -> None:
        self._lark = lark
        self._function = function
        self._root = function_schema(function)
        self._value_rules: dict[str, str] = {}  # by schema, which may contain itself

    def expression(self, syntax: Arguments) -> str:
        if isinstance(syntax, JsonArguments):
            return self._lark.json(self._root)
        refuse_if_malformed(self._function)  # the rules below trust the schema's shape
        schema = {**resolve(self._root, self._root), "type": "object"}
        if isinstance(syntax, KeywordArguments):
            return self._keywords(schema, syntax)
        key_open = self._lark.markup(syntax.key_open)
        return self._members(
            schema, syntax.separator, lambda key, value: f"{key_open} {key} {self._tagged(value, syntax)}"
        )

    def _check_keywords(self, schema: Schema) -> None:
        for keyword in _JSON_ONLY[schema["type"]]:
            if keyword in schema and self._function.get("strict"):
                subject = f"the tool {self._function['name']!r:.100}"
                refuse_unenforced(subject, f"keyword {keyword}, in this model's format for calls,")

    def _members(self, schema: Schema, separator: str, member: Callable[[str, Any], str], *, sort: bool = False) -> str:
        """An object's members in their schema's order, of which the optional ones may be missing.

        `member` makes one member's expression from its key's expression and its value's schema.
        """
        self._check_keywords(schema)
        lark, required, others = self._lark, schema.get("required", []), schema.get("additionalProperties", True)
        properties = {key: value for key, value in schema.get("properties", {}).items() if value is not False}
        properties |= {key: others for key in required if key not in properties}
        comma = lark.markup(separator)
        if not properties and others is not False:
            any_member = lark.rule(member(_ANY_KEY, others))
            return lark.rule(f"({any_member} ({comma} {any_member})*)?")
        # From the last member backwards: the members from here on if none came before, and if one did.
        first = later = lark.rule("")
        for key in reversed(sorted(properties, key=str.lower) if sort else properties):
            this = lark.rule(member(lark.literal(key), properties[key]))
            if key in required:
                first, later = lark.rule(f"{this} {later}"), lark.rule(f"{comma} {this} {later}")
            else:
                first, later = lark.rule(f"{this} {later} | {first}"), lark.rule(f"({comma} {this})? {later}")
        return first

    def _json(self, schema: Any) -> str:
        """A value in JSON."""
        return self._lark.json(standalone(schema, self._root) if isinstance(schema, Mapping) else {})

    def _bare_string(self, schema: Schema, close: str) -> str:
        """A string without quotes or escapes, and the markup that ends it."""
        self._check_keywords(schema)
        if "enum" in schema:
            choices = " | ".join(self._lark.rule(self._lark.literal(text)) for text in schema["enum"])
            return f"({choices}) {self._lark.markup(close)}"
        regexes = []
        if "minLength" in schema or "maxLength" in schema:
            regexes.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
        if "pattern" in schema:
            regexes.append(_search_regex(schema["pattern"]))
        return self._lark.text_until(close, " & ".join(regexes) or ANY_TEXT)

    def _tagged(self, schema: Any, syntax: TaggedArguments) -> str:
        """What follows a key, up to the value's closing tag."""
        lark, options = self._lark, alternatives(schema, self._root)
        strings = [option for option in options if option["type"] == "string"]
        choices = [f"{lark.markup(syntax.string_open)} {self._bare_string(s, syntax.value_close)}" for s in strings]
        is_free = any(option.keys().isdisjoint(("enum", "pattern", "minLength", "maxLength")) for option in strings)
        # Free text already allows every other value, unless the tags tell them apart.
        if len(strings) < len(options) and not (is_free and syntax.string_open == syntax.other_open):
            value = {"anyOf": [option for option in options if option["type"] != "string"]} if strings else schema
            choices.append(f"{lark.markup(syntax.other_open)} {self._json(value)} {lark.markup(syntax.value_close)}")
        return lark.rule(" | ".join(choices))

    def _keywords(self, schema: Schema, syntax: KeywordArguments) -> str:
        assign = self._lark.markup(syntax.assign)

        def member(key: str, value: Any) -> str:
            return f"{key} {assign} {self._quoted_value(value, syntax) if syntax.quote else self._json(value)}"

        return self._members(schema, syntax.separator, member, sort=syntax.sorts_keys)

    def _quoted_value(self, schema: Any, syntax: KeywordArguments) -> str:
        """A value whose strings stand between quote tags, and whose objects have bare keys."""
        if (key := to_json(schema)) not in self._value_rules:
            name = self._value_rules[key] = self._lark.new_name()
            options = alternatives(schema, self._root)
            self._lark.define(name, " | ".join(self._quoted_option(option, syntax) for option in options))
        return self._value_rules[key]

    def _quoted_option(self, schema: Schema, syntax: KeywordArguments) -> str:
        lark = self._lark
        if schema["type"] == "string":
            return f"{lark.markup(syntax.quote)} {self._bare_string(schema, syntax.quote)}"
        if schema["type"] == "object":
            return f'"{{" {self._keywords(schema, syntax)} "}}"'
        if schema["type"] != "array":
            return self._json(schema)
        self._check_keywords(schema)
        fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._quoted_value(schema.get("items") or {}, syntax)
        further = (
            f"({lark.markup(syntax.separator)} {item}){{{max(fewest - 1, 0)},{'' if most is None else int(most) - 1}}}"
        )
        return f'"[" ({item} {"" if most == 1 else further}){"" if fewest else "?"} "]"'


def _search_regex(pattern: str) -> str:
    """A Lark regex for the texts in which a schema's `pattern` is found."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else "(?s:.*)"
    inner = pattern[not before : None if after else -1].replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n")
    return f"/{before}(?:{inner}){after}/"
