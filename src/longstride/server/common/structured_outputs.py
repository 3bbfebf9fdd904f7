"""The request fields that ask for structured output, under the names of OpenAI, Anthropic, vLLM and SGLang."""

from dataclasses import dataclass

from longstride.config.sampling_params import MAX_REGEX_CHARACTERS
from longstride.config.structured_outputs import choice_regex
from longstride.errors import RequestError
from longstride.frontend.schemas.inspection import LENIENT, Schema
from longstride.frontend.schemas.json_values import parse_json
from longstride.server.common.encoding import Json
from longstride.server.common.request_model import JsonList, RequestModel, aliased


@dataclass(frozen=True)
class FormatSchema:
    """The JSON schema in a `response_format`."""

    schema: Json
    is_strict: bool  # if not, it is enforced only as far as it can be


class StructuredOutputRequest(RequestModel):
    """Reduces a request's demands on the form of its output to a JSON schema, a regex or a grammar."""

    response_format: Json | None = aliased(
        "response_format",
        "text.format",
        "output_config.format",
        "output_format",
    )
    structured_outputs: Json | None = None
    json_object: bool | None = aliased("structured_outputs.json_object")
    json_schema: Json | str | None = aliased("json_schema", "guided_json", "structured_outputs.json")
    regex: str | None = aliased("regex", "guided_regex", "structured_outputs.regex")
    choice: JsonList[str] | None = aliased("guided_choice", "structured_outputs.choice")
    grammar: str | None = aliased("grammar", "guided_grammar", "ebnf", "structured_outputs.grammar")

    def _resolve_regex(self) -> str | None:
        """Returns `regex`, or a regex that matches each string in `choice`."""
        if self.choice is None:
            return self.regex

        num_characters = sum(len(choice) + 1 for choice in self.choice)
        if self.regex is not None or not self.choice or num_characters > MAX_REGEX_CHARACTERS:
            raise RequestError(f"choice must list strings, of at most {MAX_REGEX_CHARACTERS} characters, and no regex")
        return choice_regex(self.choice)

    def _resolve_json_schema(self) -> Schema | None:
        """Returns one schema that meets every demand for JSON in the request."""
        self._check_structured_outputs()
        schema = self._parse_json_schema()
        needs_object = bool(self.json_object)

        format_schema = self._find_format_schema()
        if format_schema:
            schema = _merge_schemas(schema, format_schema)
        elif self._format_type == "json_object":
            needs_object = True
        elif self._format_type != "text":
            raise RequestError("response_format must have the type text, json_object, or json_schema with a schema")

        if needs_object:
            return _restrict_to_objects(schema or {})
        return schema

    @property
    def _format_type(self) -> object:
        if not self.response_format:
            return "text"
        return self.response_format.get("type")

    def _find_format_schema(self) -> FormatSchema | None:
        """Returns the schema in `response_format`. Chat Completions nests it, and the other APIs do not."""
        match self.response_format or {}:
            case {"json_schema": {"schema": dict(schema)} as nested}:
                strict = nested.get("strict")
            case {"type": "json_schema" | "json_object", "schema": dict(schema)} as flat:
                strict = flat.get("strict")
            case _:
                return None
        return FormatSchema(schema, is_strict=strict is not False)

    def _check_structured_outputs(self) -> None:
        constraints = (self.json_object, self.json_schema, self.regex, self.choice, self.grammar)
        has_constraint = any(constraint is not None for constraint in constraints)
        if self.structured_outputs and not has_constraint:
            raise RequestError("structured_outputs must have json, json_object, regex, choice or grammar")

    def _parse_json_schema(self) -> Schema | None:
        """Returns the `json_schema` field, which SGLang's clients send as a string."""
        if not isinstance(self.json_schema, str):
            return self.json_schema

        try:
            schema = parse_json(self.json_schema)
        except ValueError as error:
            raise RequestError(f"json_schema is not JSON ({error}); mend it") from None
        if not isinstance(schema, dict):
            raise RequestError("json_schema must be a JSON schema, which is an object")
        return schema


def _merge_schemas(field_schema: Schema | None, format_schema: FormatSchema) -> Schema:
    """Returns the one schema that `json_schema` and `response_format` agree on."""
    if field_schema is None:
        if format_schema.is_strict:
            return format_schema.schema
        return format_schema.schema | LENIENT

    if field_schema != format_schema.schema:
        raise RequestError("response_format has one JSON schema and another field a different one; give one")
    return field_schema


def _restrict_to_objects(schema: Schema) -> Schema:
    types = schema.get("type", "object")
    if not isinstance(types, list):
        types = [types]
    if "object" not in types:
        raise RequestError("json_object asks for an object, and the JSON schema allows none; give only the schema")
    return {**schema, "type": "object"}
