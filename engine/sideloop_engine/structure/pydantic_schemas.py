"""A Pydantic class's JSON schema, with the rules that the class checks and its usual schema leaves out."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from .narrowing import Schema, decimal_pattern

CLASS_CHOOSES = "x-class-chooses"  # marks a `oneOf` whose branches may overlap, since the class picks one of them
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
_EXACT_DIGITS = 15  # of a float
_NUMBER = r"-?[0-9]+(\.[0-9]+)?"
_KEYS = {"int": "^(0|-?[1-9][0-9]*)$", "float": f"^{_NUMBER}$", "decimal": f"^{_NUMBER}$", "bool": "^(true|false)$"}
_NAIVE_TIME = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]"


class ExactSchema(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> Schema:
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        number: Schema = super().decimal_schema(schema)["anyOf"][0]
        text = {"type": "string", "pattern": decimal_pattern(digits, places)}
        if all(schema.get(bound) is None for bound in _BOUNDS):
            return {"anyOf": [number, text]} if digits is None and places is None else text
        # Only a number can be kept within bounds.
        if places is not None:
            number.setdefault("multipleOf", 10**-places)
        if digits is not None:
            ceiling = 10 ** min(max(0, digits - (places or 0)), _EXACT_DIGITS)
            return {"allOf": [number, {"exclusiveMinimum": -ceiling, "exclusiveMaximum": ceiling}]}
        return number

    def complex_schema(self, schema: Any) -> Schema:
        return {"type": "string", "pattern": rf"^{_NUMBER}([+-][0-9]+(\.[0-9]+)?j)?$"}

    def datetime_schema(self, schema: Any) -> Schema:
        if schema.get("tz_constraint") != "naive":
            return super().datetime_schema(schema)
        day = "[1-9][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
        return {"type": "string", "pattern": f"^{day}T{_NAIVE_TIME}$"}

    def set_schema(self, schema: Any) -> Schema:
        return super().set_schema(schema) | {"uniqueItems": False}  # the class drops a repeat

    def frozenset_schema(self, schema: Any) -> Schema:
        return super().frozenset_schema(schema) | {"uniqueItems": False}

    def tagged_union_schema(self, schema: Any) -> Schema:
        return super().tagged_union_schema(schema) | {CLASS_CHOOSES: True}

    def dict_schema(self, schema: Any) -> Schema:
        written = super().dict_schema(schema)
        if pattern := _KEYS.get(schema.get("keys_schema", {}).get("type")):
            written["propertyNames"] = {"pattern": pattern}
        elif "patternProperties" in written:
            written["additionalProperties"] = False
        return written
