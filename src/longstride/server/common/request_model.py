"""The base of every request model. Types are strict, null counts as absent, and a field may have aliases."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, model_validator

from longstride.server.common.field_table import check_fields

T = TypeVar("T")

# A list whose validation ends at its first bad item. A million bad items would otherwise make a million errors.
JsonList = Annotated[list[T], Field(fail_fast=True)]

_MAX_EXACT_FLOAT = 2**53
_EMPTY_VALUES: tuple[object, ...] = (None, "", [])


def aliased(*aliases: str, default: object = None) -> Any:
    """Declares an optional field that clients send under any of these names. A dot leads into a nested object."""
    paths = [AliasPath(*alias.split(".")) for alias in aliases]
    return Field(default, validation_alias=AliasChoices(*paths))


class RequestModel(BaseModel):
    """A request body, or a JSON object inside one."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")

    field_table_section: ClassVar[str | None] = None  # a whole body names its section of fields.toml

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: object) -> dict[str, Any]:
        if isinstance(data, bytes):
            raise ValueError("must be a JSON object, sent as application/json")
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        if cls.field_table_section:
            check_fields(cls.field_table_section, data)

        fields = {}
        for name, value in data.items():
            if value is not None:
                fields[name] = _convert_whole_float(value)

        for aliases in _list_alias_groups(cls):
            fields |= _resolve_aliases(aliases, fields)
        return fields


def _convert_whole_float(value: object) -> object:
    """Turns 20.0 into 20. JSON has one kind of number, and some clients write integers with a point."""
    if not isinstance(value, float):
        return value
    if value.is_integer() and abs(value) < _MAX_EXACT_FLOAT:
        return int(value)
    return value


@cache
def _list_alias_groups(model: type[BaseModel]) -> list[list[str]]:
    """Returns the aliases of each field that has several."""
    groups = []
    for field in model.model_fields.values():
        alias = field.validation_alias
        if isinstance(alias, AliasChoices) and len(alias.choices) > 1:
            paths = alias.convert_to_aliases()
            groups.append([".".join(map(str, path)) for path in paths])
    return groups


def _resolve_aliases(aliases: list[str], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the value of a field that is given more than once, under the alias that pydantic reads first.

    Empty values give way to others, which must all be equal.
    """
    values = _find_alias_values(aliases, fields)
    if len(values) < 2:
        return {}

    given_aliases = [alias for alias in values if values[alias] not in _EMPTY_VALUES]
    if not given_aliases:
        return {}

    first, *others = given_aliases
    for other in others:
        if values[other] != values[first]:
            raise ValueError(f"{first} and {other} are one setting and have different values; give one")
    return {aliases[0]: values[first]}


def _find_alias_values(aliases: list[str], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the value under each alias that a request uses."""
    values = {}
    for alias in aliases:
        parent_name, _, name = alias.rpartition(".")
        parent = fields.get(parent_name) if parent_name else fields
        if isinstance(parent, dict) and name in parent:
            values[alias] = parent[name]
    return values
