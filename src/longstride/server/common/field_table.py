"""Checks a request against fields.toml, which says of each field whether it is honoured, harmless or refused."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from importlib.resources import files
from typing import Any

from longstride.errors import RequestError


class Verdict(Enum):
    HONOURED = auto()
    HARMLESS = auto()
    REFUSED = auto()


@dataclass(frozen=True)
class Rule:
    """What the server does with one field of an object, or with one type of a union."""

    verdict: Verdict
    section: str | None = None  # describes the objects in the value
    verbatim: bool = False  # the value is taken whole, whatever it holds
    reason: str = ""  # for a refusal
    neutral: list[object] | None = None  # values that are not refused; None: false, zero and the empty ones

    def refuses(self, value: object) -> bool:
        if self.verdict is not Verdict.REFUSED or value is None:
            return False
        return bool(value) if self.neutral is None else value not in self.neutral


@dataclass(frozen=True)
class Section:
    """The rules for one kind of JSON object: by field name, or in a union by the value of the `tag` field."""

    rules: Mapping[str, Rule]
    tag: str | None
    default_tag: str | None


def check_fields(section_name: str, value: object, where: str = "") -> None:
    """Raises for the first refused field in a value. The code that reads a field checks its type."""
    section = SECTIONS[section_name]
    if isinstance(value, list):
        for index, item in enumerate(value):
            check_fields(section_name, item, f"{where}[{index}]")
    elif isinstance(value, dict) and section.tag:
        _check_union(section, section.tag, value, where)
    elif isinstance(value, dict):
        _check_object(section, value, where)


def is_harmless(section_name: str, name: object) -> bool:
    rule = SECTIONS[section_name].rules.get(name) if isinstance(name, str) else None
    return rule is not None and rule.verdict is Verdict.HARMLESS


def _check_object(section: Section, fields: dict[str, Any], where: str) -> None:
    for name, value in fields.items():
        rule = section.rules.get(name)
        if rule is None:
            continue
        path = f"{where}.{name}" if where else name
        if rule.refuses(value):
            subject = f"this value of {path}" if rule.neutral else path
            raise RequestError(f"{subject} is not supported: {rule.reason}")
        if rule.section:
            check_fields(rule.section, value, path)


def _check_union(section: Section, tag: str, fields: dict[str, Any], where: str) -> None:
    kind = fields.get(tag) or section.default_tag
    if not isinstance(kind, str):
        return
    rule = section.rules.get(kind)
    if rule is None:
        served = [name for name, known in section.rules.items() if known.verdict is Verdict.HONOURED]
        advice = f"use one of {', '.join(served)}" if served else "leave it out"
        raise RequestError(f"{where} has the unknown {tag} {kind[:64]!r}; {advice}")
    if rule.verdict is Verdict.REFUSED:
        raise RequestError(f"{where} has the {tag} {kind!r}, which is not supported: {rule.reason}")
    if rule.section:
        check_fields(rule.section, fields, where)


def _read_rules(entry: Mapping[str, Any]) -> dict[str, Rule]:
    rules = {}
    for name in entry.get("honoured", "").split():
        rules[name] = Rule(Verdict.HONOURED)
    for name in entry.get("verbatim", "").split():
        rules[name] = Rule(Verdict.HONOURED, verbatim=True)
    for name, section in entry.get("nested", {}).items():
        rules[name] = Rule(Verdict.HONOURED, section=section)
    for name in entry.get("harmless", "").split():
        rules[name] = Rule(Verdict.HARMLESS)
    for name, section in entry.get("harmless_nested", {}).items():
        rules[name] = Rule(Verdict.HARMLESS, section=section)
    for reason, names in entry.get("refused", {}).items():
        for name in names.split():
            neutral = entry.get("neutral", {}).get(name)
            rules[name] = Rule(Verdict.REFUSED, reason=_TABLE["reasons"][reason], neutral=neutral)
    return rules


def _read_section(name: str) -> Section:
    entry = _TABLE["sections"][name]
    rules: dict[str, Rule] = {}
    for parent in entry.get("extends", "").split():
        rules |= _read_section(parent).rules
    return Section(rules | _read_rules(entry), entry.get("tag"), entry.get("default_tag"))


_TABLE = tomllib.loads(files(__package__).joinpath("fields.toml").read_text(encoding="utf-8"))
SECTIONS = {name: _read_section(name) for name in _TABLE["sections"]}
