"""Checks a request against fields.toml, which says of each field whether it is honoured, harmless or refused."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from importlib.resources import files
from typing import Any

from longstride.errors import RequestError

_MAX_QUOTED_CHARACTERS = 64  # of an unknown tag, in its error


class Handling(Enum):
    """What the server does with a field."""

    HONOURED = auto()  # it acts on it
    HARMLESS = auto()  # it ignores it, since the response would be the same
    REFUSED = auto()  # it returns a 400


@dataclass(frozen=True)
class Rule:
    """The table's entry for one field of an object, or for one member of a union."""

    handling: Handling
    section: str | None = None  # the section that describes the objects in the value
    is_verbatim: bool = False  # the value is taken whole, whatever it holds
    reason: str = ""  # why it is refused
    neutral_values: list[object] | None = None  # these are not refused; None stands for false, zero and empty values

    def refuses(self, value: object) -> bool:
        if self.handling is not Handling.REFUSED or value is None:
            return False
        if self.neutral_values is None:
            return bool(value)
        return value not in self.neutral_values


@dataclass(frozen=True)
class Section:
    """The rules for one kind of JSON object. They are keyed by field name, or in a union by the value of its tag."""

    rules: Mapping[str, Rule]
    tag_field: str | None  # the field that tells the members of a union apart, such as "type"
    default_tag: str | None


def check_fields(section_name: str, value: object, path: str = "") -> None:
    """Raises `RequestError` for the first refused field in a value. The code that reads a field checks its type.

    `path` says where the value lies in the request.
    """
    section = SECTIONS[section_name]
    if isinstance(value, list):
        for index, item in enumerate(value):
            check_fields(section_name, item, f"{path}[{index}]")
    elif isinstance(value, dict):
        if section.tag_field:
            _check_union(section, section.tag_field, value, path)
        else:
            _check_object(section, value, path)


def is_harmless(section_name: str, name: object) -> bool:
    """Says whether a section lists this field or tag as harmless. `name` may be any JSON value."""
    if not isinstance(name, str):
        return False
    rule = SECTIONS[section_name].rules.get(name)
    return rule is not None and rule.handling is Handling.HARMLESS


def _check_object(section: Section, fields: dict[str, Any], path: str) -> None:
    for name, value in fields.items():
        rule = section.rules.get(name)
        if rule is None:
            continue

        field_path = f"{path}.{name}" if path else name
        if rule.refuses(value):
            subject = f"this value of {field_path}" if rule.neutral_values else field_path
            raise RequestError(f"{subject} is not supported: {rule.reason}")
        if rule.section:
            check_fields(rule.section, value, field_path)


def _check_union(section: Section, tag_field: str, fields: dict[str, Any], path: str) -> None:
    tag = fields.get(tag_field) or section.default_tag
    if not isinstance(tag, str):
        return

    rule = section.rules.get(tag)
    if rule is None:
        quoted_tag = repr(tag[:_MAX_QUOTED_CHARACTERS])
        raise RequestError(f"{path} has the unknown {tag_field} {quoted_tag}; {_suggest_tags(section)}")
    if rule.handling is Handling.REFUSED:
        raise RequestError(f"{path} has the {tag_field} {tag!r}, which is not supported: {rule.reason}")
    if rule.section:
        check_fields(rule.section, fields, path)


def _suggest_tags(section: Section) -> str:
    tags = [tag for tag, rule in section.rules.items() if rule.handling is Handling.HONOURED]
    if not tags:
        return "leave it out"
    return f"use one of {', '.join(tags)}"


def _load_sections() -> dict[str, Section]:
    text = files(__package__).joinpath("fields.toml").read_text(encoding="utf-8")
    table = tomllib.loads(text)
    return {name: _read_section(table, name) for name in table["sections"]}


def _read_section(table: Mapping[str, Any], name: str) -> Section:
    entry = table["sections"][name]

    rules: dict[str, Rule] = {}
    for parent_name in _read_names(entry, "extends"):
        rules |= _read_section(table, parent_name).rules
    rules |= _read_accepted_fields(entry)
    rules |= _read_refused_fields(entry, table["reasons"])

    return Section(
        rules=rules,
        tag_field=entry.get("tag"),
        default_tag=entry.get("default_tag"),
    )


def _read_accepted_fields(entry: Mapping[str, Any]) -> dict[str, Rule]:
    rules = {}
    for name in _read_names(entry, "honoured"):
        rules[name] = Rule(Handling.HONOURED)
    for name in _read_names(entry, "verbatim"):
        rules[name] = Rule(Handling.HONOURED, is_verbatim=True)
    for name, section_name in entry.get("nested", {}).items():
        rules[name] = Rule(Handling.HONOURED, section=section_name)

    for name in _read_names(entry, "harmless"):
        rules[name] = Rule(Handling.HARMLESS)
    for name, section_name in entry.get("harmless_nested", {}).items():
        rules[name] = Rule(Handling.HARMLESS, section=section_name)
    return rules


def _read_refused_fields(entry: Mapping[str, Any], reasons: Mapping[str, str]) -> dict[str, Rule]:
    names_by_reason = entry.get("refused", {})
    neutral_values = entry.get("neutral", {})

    rules = {}
    for reason_key, names in names_by_reason.items():
        for name in names.split():
            rules[name] = Rule(
                Handling.REFUSED,
                reason=reasons[reason_key],
                neutral_values=neutral_values.get(name),
            )
    return rules


def _read_names(entry: Mapping[str, Any], key: str) -> list[str]:
    """Reads a list of names, which the table writes as one string."""
    names: str = entry.get(key, "")
    return names.split()


SECTIONS = _load_sections()
