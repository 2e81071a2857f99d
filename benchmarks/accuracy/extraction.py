"""Generates extraction cases whose schema declares optional keys in another order than the text has."""

from random import Random
from typing import Any, NamedTuple


class _Field(NamedTuple):
    key: str
    sentence: str  # `{}` stands for the value
    values: tuple[Any, ...]
    is_enum: bool = False


_NAMES = ("Ingrid Solberg", "Tomas Vega", "Amara Okafor", "Li Wen", "Noor Haddad", "Peter Novak")
_CITIES = ("Porto", "Osaka", "Tallinn", "Quito", "Accra", "Perth", "Graz")
_RECORDS = {
    "contact": (
        _Field("name", "The person's name is {}.", _NAMES),
        _Field("age", "They are {} years old.", tuple(range(19, 80))),
        _Field("city", "They live in {}.", _CITIES),
        _Field("employer", "They work for {}.", ("Northwind", "Contoso", "Globex", "Initech")),
        _Field("email", "Their email is {}.", ("kim@example.com", "info@example.org", "a.b@example.net")),
        _Field("language", "They speak {}.", ("Finnish", "Swahili", "Korean", "Dutch")),
    ),
    "order": (
        _Field("product", "The product is {}.", ("Lamp", "Kettle", "Backpack", "Monitor")),
        _Field("quantity", "The quantity is {}.", tuple(range(2, 40))),
        _Field("unit_price", "Each one costs {}.", (4.5, 19.99, 72.25, 310.75)),
        _Field("customer", "It was ordered by {}.", _NAMES),
        _Field("status", "The order is {}.", ("pending", "shipped", "cancelled"), is_enum=True),
        _Field("color", "The color is {}.", ("green", "black", "orange", "white")),
    ),
    "booking": (
        _Field("guest", "The guest is {}.", _NAMES),
        _Field("city", "The hotel is in {}.", _CITIES),
        _Field("nights", "The stay lasts {} nights.", tuple(range(2, 15))),
        _Field("check_in", "Check-in is on {}.", ("2025-03-14", "2026-11-02", "2024-07-29")),
        _Field("room_type", "The room is a {}.", ("single", "double", "suite"), is_enum=True),
        _Field("total_price", "The total price is {}.", tuple(range(180, 2400, 35))),
    ),
    "ticket": (
        _Field("title", 'The title is "{}".', ("Login fails", "Slow export", "Missing invoice")),
        _Field("type", "It is a {}.", ("bug", "question", "task"), is_enum=True),
        _Field("priority", "Its priority is {}.", ("low", "medium", "high"), is_enum=True),
        _Field("assignee", "It is assigned to {}.", _NAMES),
        _Field("estimated_hours", "It should take {} hours.", tuple(range(2, 30))),
        _Field("version", "It affects version {}.", ("2.4.1", "10.0.3", "0.9.7")),
    ),
}
_JSON_TYPES = {str: "string", int: "integer", float: "number"}


def generate_extraction(rng: Random) -> tuple[str, dict[str, Any], dict[str, list[Any]]]:
    """Returns the prompt, the schema and each key's correct values."""
    record_name, fields = rng.choice(list(_RECORDS.items()))
    declared = rng.sample(fields, rng.randint(4, len(fields)))
    mentioned = rng.sample(declared, len(declared) - rng.randint(0, 1))
    values = {field.key: rng.choice(field.values) for field in mentioned}
    required = rng.sample(list(values), rng.randint(0, 2))
    is_nullable = rng.random() < 0.5  # as pydantic writes `T | None = None`

    properties = {}
    for field in declared:
        schema: dict[str, Any] = {"type": _JSON_TYPES[type(field.values[0])]}
        if field.is_enum:
            schema["enum"] = list(field.values)
        if is_nullable and field.key not in required:
            schema = {"anyOf": [schema, {"type": "null"}], "default": None}
        properties[field.key] = schema
    text = " ".join(field.sentence.format(values[field.key]) for field in mentioned)
    return (
        f"Extract the {record_name} from this text: {text}",
        {"type": "object", "properties": properties} | ({"required": required} if required else {}),
        {key: [values[key]] if key in values else ["", None] for key in properties},
    )
