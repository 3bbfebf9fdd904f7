"""Writes the grammar of one tool call in Qwen's XML or DeepSeek's DSML.

A string is written bare between its parameter's tags, so a regular expression holds it to its schema. Any other value
is JSON, which llguidance holds to its schema.
"""

from collections.abc import Callable
from functools import partial

from longstride.errors import RequestError
from longstride.frontend.grammar.lark import OPTIONAL_WHITESPACE, LarkBuilder, literal, one_of, regex_body, sequence
from longstride.frontend.grammar.schema_rewrites import standalone_subschema
from longstride.frontend.schemas.inspection import (
    ANY_TYPE,
    Schema,
    allowed_types,
    allows_strings,
    branches,
    enum_values,
    is_leaf,
    leaves,
    listed_properties,
    required_properties,
)
from longstride.frontend.tokenization.markers import DSML
from longstride.frontend.tool_calling.bare_strings import is_bare_string, needs_quotes
from longstride.frontend.tool_calling.syntaxes import DsmlSyntax, TaggedSyntax, XmlSyntax
from longstride.frontend.tool_calling.tools import Tool

_ANY_TEXT = "(?s:.*)"
_KEYWORDS_THAT_NARROW_A_TYPE = {"const", "enum", "allOf", "oneOf"}


def xml_call_grammar(lark: LarkBuilder, syntax: XmlSyntax, tool: Tool, schema: Schema | None) -> str:
    """Returns an expression for one call of the tool, whose arguments fit `schema` if there is one."""
    if schema is not None and _constrains_parameters(tool, schema):
        write_parameter = partial(_xml_parameter, lark, syntax, root=schema, strict=tool.strict)
        parameters = _listed_parameters(syntax, tool, schema, write_parameter)
    else:
        any_tag = sequence(literal(syntax.parameter_start), r"/[^>\n]{1,256}>\n/")
        any_value = _xml_bare_value(lark, syntax, [{}])
        parameters = [f"({any_tag} {any_value})*"]

    opening_tag = literal(f"{syntax.opening}{tool.name}>\n")
    closing_tag = literal(f"{syntax.function_end}\n")
    return sequence(opening_tag, *parameters, closing_tag)


def dsml_call_grammar(lark: LarkBuilder, syntax: DsmlSyntax, tool: Tool, schema: Schema | None) -> str:
    """Returns an expression for one call of the tool, whose arguments fit `schema` if there is one."""
    if schema is not None and _constrains_parameters(tool, schema):
        write_parameter = partial(_dsml_parameter, lark, syntax, root=schema, strict=tool.strict)
        parameters = _listed_parameters(syntax, tool, schema, write_parameter)
    else:
        any_tag = sequence(literal(syntax.parameter_start), r'/[^"\n]{1,256}" string="(true|false)">/')
        any_value = _dsml_bare_value(lark, syntax, _bare_strings({}, forbidden=(DSML,)))
        parameters = [f"({any_tag} {any_value})*"]

    opening_tag = literal(f'{syntax.opening}{tool.name}">\n')
    empty_line = literal("\n") + "?"  # V4.1 leaves one in a call without parameters
    return sequence(opening_tag, *parameters, empty_line, literal(syntax.function_end), OPTIONAL_WHITESPACE)


def _constrains_parameters(tool: Tool, schema: Schema) -> bool:
    """A tool that is not strict and lists no parameters takes any."""
    return tool.strict or bool(listed_properties(schema))


def _listed_parameters(
    syntax: TaggedSyntax, tool: Tool, schema: Schema, write_parameter: Callable[[str, object], str]
) -> list[str]:
    """Returns an expression for each parameter, in the schema's order."""
    required = required_properties(schema, f"the schema of {tool.name}")
    properties = listed_properties(schema)
    for key in required:
        properties.setdefault(key, {})

    parameters = []
    for key, value_schema in properties.items():
        if not syntax.key_characters.fullmatch(key):
            raise RequestError(f"this model cannot spell the parameter {key!r} of {tool.name}; rename it")
        repetition = "" if key in required else "?"
        parameters.append(f"({write_parameter(key, value_schema)}){repetition}")
    return parameters


def _xml_parameter(
    lark: LarkBuilder, syntax: XmlSyntax, key: str, schema: object, *, root: Schema, strict: bool
) -> str:
    opening_tag = literal(f"{syntax.parameter_start}{key}>\n")
    if is_bare_string(schema, root):
        return sequence(opening_tag, _xml_bare_value(lark, syntax, leaves(schema, root)))

    json_value = lark.add_json(standalone_subschema(schema, root), strict=strict)
    value = one_of(json_value, *_python_constants(schema, root))
    return sequence(opening_tag, value, _xml_closing_tag(syntax))


def _xml_bare_value(lark: LarkBuilder, syntax: XmlSyntax, schema_leaves: list[Schema]) -> str:
    """Returns a terminal for the strings and the null that these leaves allow, with the closing tag."""
    tags = (syntax.parameter_start, syntax.parameter_end, syntax.function_end)
    values = []
    for leaf in schema_leaves:
        alternatives = _bare_strings(leaf, forbidden=tags)
        if _allows_null(leaf):
            alternatives.append(literal("null"))
        values.append(" | ".join(alternatives))
    return lark.add_terminal(sequence(one_of(*values), _xml_closing_tag(syntax)))


def _xml_closing_tag(syntax: XmlSyntax) -> str:
    return literal(f"\n{syntax.parameter_end}\n")


def _allows_null(leaf: Schema) -> bool:
    values = enum_values(leaf)
    if values is not None and None not in values:
        return False
    return "null" in allowed_types(leaf, {})


def _python_constants(schema: object, root: Schema) -> list[str]:
    """Returns those of True, False and None that are sure to fit the schema.

    Qwen's template teaches them, and a model that is denied its None might write 0.
    """
    for branch in branches(schema, root):
        if branch.keys() & _KEYWORDS_THAT_NARROW_A_TYPE:
            return []
        if "type" in branch and not is_leaf(branch):
            return []

    types = allowed_types(schema, root)
    constants = []
    if "boolean" in types:
        constants += ["True", "False"]
    if "null" in types:
        constants.append("None")
    return [literal(constant) for constant in constants]


def _dsml_parameter(
    lark: LarkBuilder, syntax: DsmlSyntax, key: str, schema: object, *, root: Schema, strict: bool
) -> str:
    types = allowed_types(schema, root)
    # A leaf that names no type stands for any type only if no other leaf names one.
    has_unclear_type = ANY_TYPE in types and len(types) > 1
    strings = []
    if not has_unclear_type and not needs_quotes(schema, root):
        for leaf in leaves(schema, root):
            strings += _bare_strings(leaf, forbidden=(DSML,))

    tag_start = f'{syntax.parameter_start}{key}" string='
    alternatives = []
    if strings:
        bare_value = _dsml_bare_value(lark, syntax, strings)
        alternatives.append(sequence(literal(tag_start + '"true">'), bare_value))
    if not strings or types != {"string"}:
        json_value = lark.add_json(standalone_subschema(schema, root), strict=strict)
        alternatives.append(sequence(literal(tag_start + '"false">'), json_value, _dsml_closing_tag(syntax)))
    return " | ".join(alternatives)


def _dsml_bare_value(lark: LarkBuilder, syntax: DsmlSyntax, strings: list[str]) -> str:
    """Returns a terminal for one of these strings, with the closing tag."""
    return lark.add_terminal(sequence(one_of(*strings), _dsml_closing_tag(syntax)))


def _dsml_closing_tag(syntax: DsmlSyntax) -> str:
    return literal(f"{syntax.parameter_end}\n")


def _bare_strings(leaf: Schema, forbidden: tuple[str, ...]) -> list[str]:
    """Returns alternatives for the strings that a leaf allows. Free text holds none of the forbidden texts."""
    if not allows_strings(allowed_types(leaf, {})):
        return []
    values = enum_values(leaf)
    if values is not None:
        return [literal(value) for value in values if isinstance(value, str)]

    min_length = _length_bound(leaf, "minLength") or "0"
    max_length = _length_bound(leaf, "maxLength")
    any_forbidden = regex_body("|".join(forbidden))
    conditions = [
        f"/(?s:.{{{min_length},{max_length}}})/",
        f"~/{_ANY_TEXT}({any_forbidden}){_ANY_TEXT}/",
    ]
    if isinstance(leaf.get("pattern"), str):
        conditions.append(_whole_string_regex(leaf["pattern"]))
    return [" & ".join(conditions)]


def _length_bound(leaf: Schema, keyword: str) -> str:
    bound = leaf.get(keyword)
    return str(bound) if type(bound) is int else ""


def _whole_string_regex(pattern: str) -> str:
    """Translates a schema's `pattern`, which may match anywhere in a string unless it is anchored."""
    before = _ANY_TEXT
    after = _ANY_TEXT
    if pattern.startswith("^"):
        pattern = pattern.removeprefix("^")
        before = ""
    if pattern.endswith("$") and not pattern.endswith(r"\$"):
        pattern = pattern.removesuffix("$")
        after = ""
    return f"/{before}({regex_body(pattern)}){after}/"
