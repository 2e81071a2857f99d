"""The requests of the serving benchmark. Each brings a schema of its own, so no cache of grammars helps."""

import json
import lzma
import random
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple


@dataclass
class Case:
    name: str
    prompt: str
    schema: Any
    answer: dict[str, Any] | None = None


class Fact(NamedTuple):
    key: str
    schema: dict[str, Any]
    value: Any
    sentence: str  # with {} for the value


FIRST_NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Julia"]
LAST_NAMES = ["Berg", "Costa", "Diaz", "Evans", "Fischer", "Gupta", "Haddad", "Ito", "Jones", "Kim"]
CITIES = ["Oslo", "Lisbon", "Nairobi", "Osaka", "Toronto", "Lima", "Krakow", "Perth"]
PRODUCTS = ["desk lamp", "climbing rope", "coffee grinder", "rain jacket", "garden hose", "keyboard"]
CARRIERS = ["air", "rail", "road", "sea"]
COMPLAINTS = {
    "billing": "I was charged twice for the {}.",
    "delivery": "The {} has still not arrived.",
    "damage": "The {} came with a crack down one side.",
    "refund": "I sent the {} back and want my money returned.",
    "warranty": "The {} stopped working after a month. Is it still covered?",
    "cancellation": "Please cancel my order for the {}.",
    "account": "I cannot log in to see my order for the {}.",
    "wrong_item": "I ordered a {} and got something else.",
}
MOODS = {"calm": "There is no hurry, thank you.", "angry": "This is outrageous. Fix it today!"}
LONG_DOCUMENT_ORDERS = 16  # about 1,600 tokens


def make_order_facts(rng: random.Random) -> list[Fact]:
    """A made-up order."""
    text = {"type": "string", "maxLength": rng.randint(30, 90)}
    customer = f"{rng.choice(FIRST_NAMES)} {rng.choice(LAST_NAMES)}"
    email = f"{customer.lower().replace(' ', '.')}@example.com"
    code = f"{''.join(rng.choices('ABCDEFGH', k=2))}-{rng.randint(1000, 9999)}"
    date = f"20{rng.randint(20, 29)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
    amount = {"type": "integer", "minimum": 1, "maximum": rng.randint(100, 9999)}
    price = rng.randint(200, 9999) / 100
    facts = [
        ("order_id", {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}, code, "The order number is {}."),
        ("customer", text, customer, "It was placed by {}."),
        ("email", text, email, "Send questions to {}."),
        ("city", text, rng.choice(CITIES), "The parcel goes to {}."),
        ("product", text, rng.choice(PRODUCTS), "The item ordered is a {}."),
        ("quantity", amount, rng.randint(2, 99), "The buyer wants {} of them."),
        ("unit_price", {"type": "number"}, price, "Each one costs {} euros."),
        ("due_date", {"type": "string", "format": "date"}, date, "Delivery is due on {}."),
        ("transport", {"type": "string", "enum": CARRIERS}, rng.choice(CARRIERS), "It travels by {}."),
    ]
    return [Fact(*fact) for fact in facts]


def describe(facts: list[Fact]) -> str:
    return " ".join(fact.sentence.format(fact.value) for fact in facts)


def make_object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def make_extraction_case(name: str, context: str, facts: list[Fact], rng: random.Random) -> Case:
    requested = rng.sample(facts, rng.randint(4, 7))
    answer = {fact.key: fact.value for fact in requested}
    prompt = f"{context}\n\nExtract a JSON object with the keys {', '.join(answer)}. Write only the JSON."
    return Case(name, prompt, make_object_schema({fact.key: fact.schema for fact in requested}), answer)


def extraction(name: str, rng: random.Random) -> Case:
    """a made-up order, to be turned into JSON"""
    facts = make_order_facts(rng)
    return make_extraction_case(name, describe(facts), facts, rng)


def long_document(name: str, rng: random.Random) -> Case:
    """many orders, of which one is to be turned into JSON"""
    orders = [make_order_facts(rng) for _ in range(LONG_DOCUMENT_ORDERS)]
    facts = rng.choice(orders)
    context = "\n\n".join([*map(describe, orders), f"Find the order {facts[0].value}."])
    return make_extraction_case(name, context, facts, rng)


def classification(name: str, rng: random.Random) -> Case:
    """a customer's message, to be given two labels"""
    topics = rng.sample(list(COMPLAINTS), rng.randint(4, len(COMPLAINTS)))
    answer = {"topic": rng.choice(topics), "mood": rng.choice(list(MOODS))}
    complaint = COMPLAINTS[answer["topic"]].format(rng.choice(PRODUCTS))
    prompt = (
        f"{rng.choice(FIRST_NAMES)} {rng.choice(LAST_NAMES)} of {rng.choice(CITIES)} writes: "
        f'"{complaint} {MOODS[answer["mood"]]}"\n\nClassify the message as a JSON object with the keys '
        f"topic ({', '.join(topics)}) and mood ({', '.join(MOODS)}). Write only the JSON."
    )
    labels = {"topic": topics, "mood": list(MOODS)}
    schema = make_object_schema({key: {"type": "string", "enum": values} for key, values in labels.items()})
    return Case(name, prompt, schema, answer)


def endless(name: str, rng: random.Random) -> Case:
    """a list too long to finish, so that constrained and free replies have the same length"""
    case = extraction(name, rng)
    schema = {"type": "array", "items": case.schema, "minItems": 1000}
    return Case(name, f"{case.prompt} Then make up a thousand more such orders.", schema)


Workload = Callable[[str, random.Random], Case]
WORKLOADS: dict[str, Workload] = {
    "extraction": extraction,
    "classification": classification,
    "long-document": long_document,
    "endless": endless,
}


def generate_cases(workload: str, rng: random.Random) -> Iterator[Case]:
    """Never ends, and never repeats a schema."""
    seen = set()
    for number in count():
        case = WORKLOADS[workload](f"{workload}-{number}", rng)
        if (key := hash(json.dumps(case.schema))) not in seen:
            seen.add(key)
            yield case


def read_maskbench_cases(path: Path, rng: random.Random) -> Iterator[Case]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8-sig") as file:
        lines = [line for line in file if line.strip()]
    rng.shuffle(lines)
    for record in map(json.loads, lines):
        yield Case(record["name"], "Write a short example document as JSON.", record["schema"])


def make_slow_case(size: int, rng: random.Random) -> Case:
    """Its schema takes time in proportion to `size` to compile: each property needs its own automaton."""
    properties = {}
    for number in range(size):
        word = "".join(rng.choices(string.ascii_lowercase, k=8))
        excluded = {"pattern": "a[a-z]{8}$"}
        properties[f"field_{number}"] = {"type": "string", "pattern": f"^{word}", "not": excluded}
    return Case("slow", "Write a JSON object.", make_object_schema(properties))
