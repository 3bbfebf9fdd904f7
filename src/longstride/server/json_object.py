"""The base of every request body: strict types, null as absent, and fields with several spellings."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, model_validator

from longstride.server.common.field_table import check_fields

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # a million bad items would otherwise make a million errors


def spelled(*names: str, default: object = None) -> Any:
    """An optional field with several spellings. A dot leads into an object."""
    return Field(default, validation_alias=AliasChoices(*(AliasPath(*name.split(".")) for name in names)))


class Strict(BaseModel):
    """A JSON object in a request."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")
    section: ClassVar[str | None] = None  # of fields.toml, for a whole body

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, data: object) -> dict[str, Any]:
        if isinstance(data, bytes):
            raise ValueError("must be a JSON object, sent as application/json")
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        if cls.section:
            check_fields(cls.section, data)
        given = {name: _whole(value) for name, value in data.items() if value is not None}
        for spellings in _spellings(cls):
            given |= _agreed_value(spellings, given)
        return given


def _whole(value: object) -> object:
    """JSON has one kind of number, and some clients write 20 as 20.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


@cache
def _spellings(model: type[BaseModel]) -> list[list[str]]:
    """The spellings of each field that has several."""
    found = []
    for field in model.model_fields.values():
        alias = field.validation_alias
        if isinstance(alias, AliasChoices) and len(alias.choices) > 1:
            found.append([".".join(map(str, path)) for path in alias.convert_to_aliases()])
    return found


def _agreed_value(spellings: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The value of a field that is given more than once, under the spelling that pydantic reads first."""
    values = {}
    for spelling in spellings:
        outer, _, inner = spelling.partition(".")
        holder = given.get(outer) if inner else given
        if isinstance(holder, dict) and (inner or outer) in holder:
            values[spelling] = holder[inner or outer]
    stated = {spelling: value for spelling, value in values.items() if value not in (None, "", [])}
    if len(values) < 2 or not stated:
        return {}
    first, *others = stated
    for other in others:
        if stated[other] != stated[first]:
            raise ValueError(f"{first} and {other} are one setting and have different values; give one")
    return {spellings[0]: stated[first]}
