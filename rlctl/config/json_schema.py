"""A JSON schema of recipe files as they are written, which allows more than a loaded recipe holds."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.load.messages import TABLES
from rlctl.config.recipe import Recipe
from rlctl.config.schema.guard import BUILT_IN

_EXTENDS = (
    "A recipe to start from: a file, from this one's folder, or a shipped recipe's name. Tables are merged, "
    "and lists are replaced."
)


class _ForToml(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # TOML has no null

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        written = super().default_schema(schema)
        if written.get("default") is None or isinstance(written["default"], dict):
            written.pop("default", None)
        return written

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        """What runs before a list is validated puts a lone value in one."""
        written = super().function_before_schema(schema)
        return {"anyOf": [written["items"], written]} if written.get("type") == "array" else written

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        written = super().dict_schema(schema)
        return written | {"additionalProperties": False} if "patternProperties" in written else written

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """Where the type is inherited, the keys may fit several."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def schema() -> dict[str, Any]:
    """In draft 7, which editors know best."""
    whole = Recipe.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_ForToml)
    definitions = whole.pop("$defs")
    for table in (whole, *definitions.values()):
        _describe(table)
    definitions["Guard"]["anyOf"] = [
        {"required": definitions["Guard"].pop("required")},
        {"required": ["name"], "properties": {"name": {"enum": list(BUILT_IN)}}},
    ]

    # What a recipe must have may be in the one that it extends. The items of a list are never merged.
    needed = {name: definitions[model.__name__].pop("required", []) for name, model in TABLES.items()}
    for model in ALGORITHM_TYPES.values():
        definitions[model.__name__].pop("required", None)
    alone = {
        "required": whole.pop("required"),
        "properties": {
            **{name: {"required": keys} for name, keys in needed.items() if keys},
            "algorithm": {"if": {"required": ["type"]}, "else": {"$ref": "#/definitions/GrpoSettings"}},
        },
    }
    extends = {"type": "string", "minLength": 1, "description": _EXTENDS}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **whole,
        "title": "rlctl recipe",
        "properties": {"extends": extends, **whole["properties"]},
        "if": {"required": ["extends"]},
        "else": alone,
        "definitions": definitions,
    }


def _describe(table: dict[str, Any]) -> None:
    """A type means what its table's docstring says. A docstring's line breaks mean nothing."""
    keys = table.get("properties", {})
    if "type" in keys and "description" in table:
        keys["type"].setdefault("description", table["description"])
    for one in (table, *keys.values()):
        if "description" in one:
            one["description"] = " ".join(one["description"].split())
