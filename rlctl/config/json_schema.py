"""Builds the JSON schema of recipe files. A file may leave out keys that it inherits with `extends`."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.descriptions import described_fields
from rlctl.config.keys import TABLES
from rlctl.config.recipe import Recipe
from rlctl.config.schema.guard import BUILT_IN

_EXTENDS = (
    "A recipe to start from: a file, relative to this one, or a shipped recipe's name. Tables are merged, "
    "and lists are replaced."
)


class _ForToml(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        for key, field in described_fields(schema["cls"]).items():
            if field.description:
                result["properties"][field.alias or key]["description"] = field.description
        return result

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # TOML has no null

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        result = super().default_schema(schema)
        if result.get("default") is None or isinstance(result["default"], dict):
            result.pop("default", None)
        return result

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        """Allow a lone value for a list, since a list's before-validator wraps such a value."""
        result = super().function_before_schema(schema)
        forms = result.get("anyOf", [result])
        items = [form["items"] for form in forms if form.get("type") == "array"]
        lone = [item for item in items if item not in forms]
        return {"anyOf": [*lone, *forms]} if lone else result

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        result = super().dict_schema(schema)
        return result | {"additionalProperties": False} if "patternProperties" in result else result

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """Use `anyOf`, because the keys may fit several types when `type` is inherited."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def schema() -> dict[str, Any]:
    """Return the schema in draft 7, which editors support best."""
    root = Recipe.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_ForToml)
    definitions = root.pop("$defs")
    for table in (root, *definitions.values()):
        _describe(table)
    definitions["Guard"]["anyOf"] = [
        {"required": definitions["Guard"].pop("required")},
        {"required": ["name"], "properties": {"name": {"enum": list(BUILT_IN)}}},
    ]

    # A required key may be in the base recipe. The items of a list are never merged.
    required = {name: definitions[model.__name__].pop("required", []) for name, model in TABLES.items()}
    for model in ALGORITHM_TYPES.values():
        definitions[model.__name__].pop("required", None)
    without_extends = {
        "required": root.pop("required"),
        "properties": {
            **{name: {"required": keys} for name, keys in required.items() if keys},
            "algorithm": {"if": {"required": ["type"]}, "else": {"$ref": "#/definitions/GrpoSettings"}},
        },
    }
    extends = {"type": "string", "minLength": 1, "description": _EXTENDS}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **root,
        "title": "rlctl recipe",
        "properties": {"extends": extends, **root["properties"]},
        "if": {"required": ["extends"]},
        "else": without_extends,
        "definitions": definitions,
    }


def _describe(table: dict[str, Any]) -> None:
    """Describe the key `type` with its table's docstring, and join the lines of each description."""
    keys = table.get("properties", {})
    if "type" in keys and "description" in table:
        keys["type"].setdefault("description", table["description"])
    for entry in (table, *keys.values()):
        if "description" in entry:
            entry["description"] = " ".join(entry["description"].split())
