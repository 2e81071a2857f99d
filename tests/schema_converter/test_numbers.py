import json
import random
from decimal import Decimal

import pytest

from schema_converter import SchemaError, schema_to_grammar
from tests.schema_converter.checks import Text, check_schema, check_walks


def make_number(**keywords):
    return {"type": "number", **keywords}


def test_invalid_syntax_and_overflow_are_rejected():
    check_schema(
        make_number(),
        [0, -0.5, 1e-7, 1e22, 1.5e300, 2**64 - 1, 0.00012345678901234567],
        [*map(Text, ["01", "1.", ".5", "+1", "1e", "NaN", "1e309", "99999999999e300", "1" * 21])],
    )


def test_integer_bounds_are_enforced():
    check_schema(
        {"type": "integer", "minimum": -37, "maximum": 205}, [-37, 0, 99, 205], [-38, 206, 1.5, Text("07")]
    )
    check_schema({"type": "integer", "exclusiveMinimum": 0.5, "exclusiveMaximum": 3}, [1, 2], [0, 3])
    check_schema({"type": "integer", "maximum": 2**63 - 1}, [2**63 - 1], [2**63])
    check_schema({"type": "integer", "minimum": 10**30}, [10**30], [10**30 - 1])


def test_draft_4_exclusive_flags():
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}
    check_schema(schema, [1.01], [1, 1.0])


def test_open_bounds_survive_rounding_to_a_double():
    check_schema(
        make_number(exclusiveMinimum=0, exclusiveMaximum=1),
        [0.9999999999999999, 1e-5 * 100],
        [*map(Text, ["0.99999999999999999", "0.0", "-0.0", "1e-400", "1.0"])],
    )
    check_schema(make_number(maximum=2**63 - 1), [2**63 - 1], [float(2**63), Text("9223372036854775807.0")])


def test_exponents_stay_within_bounds():
    check_schema(make_number(minimum=0), [1.6e-5, 1e22], [-1e-7])
    check_schema(make_number(minimum=2e-30, maximum=3e-29), [2e-30, 9.5e-30, 3e-29], [1.9e-30, 3.1e-29])
    check_schema(make_number(minimum=1e300), [1e300, 2.5e305], [9e299])


def test_mantissa_does_not_exceed_maximum():
    check_schema(make_number(minimum=0, maximum=5), [4e-5], [Text("8e-1")])


def test_multiple_of_is_enforced():
    check_schema(make_number(multipleOf=0.01), [19.99, 0.07, -3, Text("1.50")], [0.001, 1e-7])
    check_schema(make_number(multipleOf=2.5, minimum=1, maximum=10), [2.5, 5, 10.0], [0, 6, 12.5])
    check_schema({"type": "integer", "multipleOf": 1_000_000}, [0, -7_000_000], [100_000])
    check_schema({"type": "integer", "multipleOf": 1.5}, [3], [2, 4.5])
    check_schema(make_number(**{"not": {"type": "integer"}}), [1.5], [1, 1.0, Text("1.00000000000000000001")])


def test_constants_intersect_with_types_and_bounds():
    check_schema({"type": "integer", "enum": [1, 2.0, 2.5, True, "1"]}, [1, 2], [2.5, True, "1"])
    check_schema({"type": "number", "not": {"enum": [0, 1.5]}}, [0.1, 2], [0, 0.0, 1.5, Text("1.50")])


@pytest.mark.parametrize("seed", range(4))
def test_random_ranges_are_exact(seed):
    generator = random.Random(seed)

    def generate_decimal():
        return Decimal(generator.randint(-1200, 1200)).scaleb(-generator.randrange(4))

    for _ in range(25):
        low, high = sorted([generate_decimal(), generate_decimal()])
        low_is_open, high_is_open = generator.random() < 0.5, generator.random() < 0.5
        step = generator.choice([None, None, Decimal("0.25"), Decimal(7), Decimal("0.03"), Decimal("0.01")])
        schema = {
            "type": "number",
            "exclusiveMinimum" if low_is_open else "minimum": float(low),
            "exclusiveMaximum" if high_is_open else "maximum": float(high),
            **({"multipleOf": float(step)} if step else {}),
        }
        try:
            grammar = schema_to_grammar(schema)
        except SchemaError:
            grammar = None
        near_edges = [edge + Decimal(offset) for edge in (low, high) for offset in ("-0.0001", "0", "0.0001")]
        for value in near_edges + [generate_decimal() for _ in range(60)]:
            valid = low <= value <= high and not (step and value % step)
            valid = valid and not (low_is_open and value == low) and not (high_is_open and value == high)
            assert bool(grammar and grammar.accepts(f"{value.normalize():f}")) == valid, (
                json.dumps(schema),
                value,
            )
        if grammar:
            check_walks(schema, grammar, generator, 5)


BINARY_1E23 = int(1e23)  # 99999999999999991611392


def test_float_constants_keep_their_decimal_value():
    check_schema({"type": "integer", "multipleOf": 10, "enum": [1e23, 20]}, [1e23, 20], [BINARY_1E23])
    check_schema({"type": "integer", "const": 1e22}, [10**22], [])
    check_schema(
        {"type": "array", "items": {"enum": [1e23, 10**23]}, "uniqueItems": True}, [[1e23]], [[BINARY_1E23]]
    )
    check_schema({"enum": [1e23, 1], "not": {"const": 10**23}}, [1], [1e23])
    draft_4 = {"$schema": "http://json-schema.org/draft-04/schema#", "type": "integer", "enum": [1e23]}
    check_schema(draft_4, [10**23], [1e23, BINARY_1E23], walks=0)


def test_float_bounds_hold_as_decimals_and_as_doubles():
    check_schema({"type": "integer", "minimum": 1e23}, [10**23], [BINARY_1E23, 10**23 - 1])
    check_schema({"type": "integer", "maximum": -1e23}, [-(10**23)], [-BINARY_1E23])
    check_schema({"type": "integer", "minimum": 9e22, "maximum": 1e23}, [BINARY_1E23], [BINARY_1E23 + 1])
    check_schema({"type": "integer", "minimum": 9e22, "maximum": 10**23}, [10**23], [10**23 + 1])
    check_schema({"type": "integer", "minimum": 1e23, "multipleOf": 1e22}, [10**23], [BINARY_1E23])
    check_schema(make_number(minimum=1e23, maximum=1e23), [1e23], [BINARY_1E23], walks=0)
    check_schema(make_number(maximum=10**23 - 1), [9e22], [1e23])
