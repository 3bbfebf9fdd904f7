"""Validates the fields of a plain dataclass with pydantic, and words each failure in one line.

Importing pydantic would nearly double the time of `longstride --help`, which reads the options' declarations. So the
options are standard dataclasses, and pydantic is imported when the first value is validated.
"""

import dataclasses
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from longstride.errors import LongstrideError


class Rule:
    """Says, inside `Annotated`, what a value must be: in words for the error, and in pydantic's terms."""

    def __init__(self, expected: str, *, validate_as: Any = None, shows_value: bool = True, **constraints: Any) -> None:
        """`constraints` are keywords of `pydantic.Field`, and `validate_as` replaces the annotated type.

        An error repeats the wrong value unless `shows_value` is false, as for one that may be long or private.
        """
        self.expected = expected
        self.shows_value = shows_value
        self._validate_as = validate_as
        self._constraints = constraints

    def __get_pydantic_core_schema__(self, annotated_type: Any, handler: Any) -> Any:
        from pydantic import Field

        validated_type = self._validate_as or annotated_type
        return handler.generate_schema(Annotated[validated_type, Field(**self._constraints)])


class FieldValidator:
    """Validates values for the fields of one dataclass, in pydantic's strict mode: "1" and True are not numbers."""

    def __init__(self, dataclass_type: type[Any], error_type: type[LongstrideError]) -> None:
        self._annotations = {field.name: field.type for field in dataclasses.fields(dataclass_type)}
        self._error_type = error_type
        self._compiled: dict[str, Callable[[object], Any]] = {}

    def validate(self, name: str, value: object, label: str) -> Any:
        """Returns the value as the field's type. The error for a wrong one calls the field `label`."""
        if name not in self._compiled:
            self._compiled[name] = _compile(self._annotations[name])

        try:
            return self._compiled[name](value)
        except ValueError as error:
            message = self._describe_failure(name, value, label, error)
        raise self._error_type(message)  # outside the handler, since pydantic's error quotes the value

    def _describe_failure(self, name: str, value: object, label: str, error: Any) -> str:
        """Words one of pydantic's `ValidationError`s."""
        if any(detail["type"] == "string_unicode" for detail in error.errors()):
            return f"{label} must be valid Unicode, and holds a lone surrogate; remove it"

        rule = _find_rule(self._annotations[name])
        if rule.shows_value:
            return f"{label} must be {rule.expected}, not {value!r}"
        return f"{label} must be {rule.expected}"


def _find_rule(annotation: Any) -> Rule:
    """Returns the rule in a field's annotation. Booleans, strings and choices need not state one."""
    required_type = strip_optional(annotation)
    if required_type is bool:
        return Rule("true or false")
    if required_type is str:
        return Rule("a string")
    if get_origin(required_type) is Literal:
        choices = ", ".join(get_args(required_type))
        return Rule(f"one of {choices}")

    rule: Rule = required_type.__metadata__[-1]
    return rule


def strip_optional(annotation: Any) -> Any:
    """Returns `X` for `X | None`, and any other annotation as it is."""
    if get_origin(annotation) in (Union, UnionType):
        return get_args(annotation)[0]
    return annotation


def _compile(annotation: Any) -> Callable[[object], Any]:
    from pydantic import ConfigDict, TypeAdapter

    adapter = TypeAdapter(annotation, config=ConfigDict(strict=True))
    return adapter.validator.validate_python
