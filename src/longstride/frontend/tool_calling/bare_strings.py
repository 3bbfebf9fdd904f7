"""Decides which parameters of a tagged call are bare strings. A call's grammar and its parser must agree on that."""

from longstride.frontend.schemas.inspection import Schema, allowed_types, branches, is_intersection, is_leaf

_JSON_ONLY_KEYWORDS = {"format", "not"}
_STRING_KEYWORDS = {"const", "enum", "pattern", "minLength", "maxLength"}


def is_bare_string(schema: object, root: Schema) -> bool:
    """Says whether the value, unless it is null, is always a string without quotes."""
    types = allowed_types(schema, root) - {"null"}
    return types == {"string"} and not needs_quotes(schema, root)


def needs_quotes(schema: object, root: Schema) -> bool:
    """Says whether a string must be written as JSON. Only the JSON compiler knows formats and intersections."""
    for branch in branches(schema, root):
        if branch.keys() & _JSON_ONLY_KEYWORDS or is_intersection(branch):
            return True
        # Such a keyword intersects with the branches below it.
        if branch.keys() & _STRING_KEYWORDS and not is_leaf(branch):
            return True
    return False
