"""Traverses a schema and generates one expression for each of its type constraints."""

import json
from collections import deque
from collections.abc import Sequence
from copy import copy
from functools import cache

from grammar_engine.errors import GrammarError
from grammar_engine.expressions import Expr, Literal, Rule, make_choice
from schema_converter.codegen.arrays import generate_array_items
from schema_converter.codegen.declared_keys import add_sibling_keys
from schema_converter.codegen.escapes import encode_string, encode_string_variants
from schema_converter.codegen.numbers import encode_number, generate_number
from schema_converter.codegen.objects import MemberGenerator
from schema_converter.codegen.punctuation import Elements, Punctuation
from schema_converter.codegen.strings import generate_string
from schema_converter.codegen.tracked_objects import TrackedMemberGenerator, needs_tracking
from schema_converter.codegen.unordered_objects import UnorderedMemberGenerator
from schema_converter.errors import UnlocatedError
from schema_converter.normalizer.solver import Solver
from schema_converter.type_constraints import (
    ANY_BY_TYPE,
    ANYTHING,
    ArrayConstraint,
    Constants,
    NumberConstraint,
    ObjectConstraint,
    Schema,
    StringConstraint,
    TypeConstraint,
)


class CodeGenerator:
    """Arrays and objects get a rule immediately and its body later, so nesting causes no recursion."""

    def __init__(
        self, punctuation: Punctuation, key_order: str, expressions: dict[Schema | TypeConstraint, Expr]
    ) -> None:
        self.solver = Solver()
        self.punctuation = punctuation
        self.key_order = key_order
        self.declared_keys_only = False
        # The matcher compares the items of a unique array as text, so equal items must have equal text.
        self.is_compared = False
        # If one object could match in two key orders, all keys are ordered by first occurrence.
        self.key_ranks: dict[str, int] | None = None
        self._expressions = dict(expressions)
        self._keys: dict[str, Expr] = {}
        self._pending: deque[tuple[CodeGenerator, Rule, ArrayConstraint | ObjectConstraint, object]] = deque()
        self._comparing_generator: CodeGenerator | None = None

    @classmethod
    def create_for_style(cls, punctuation: Punctuation, key_order: str) -> "CodeGenerator":
        return cls(punctuation, key_order, _generate_unconstrained(punctuation))

    def get_comparing_generator(self) -> "CodeGenerator":
        """Returns the generator for compared items. That of a comparing generator also ranks keys."""
        if self._comparing_generator is None:
            comparing = copy(self)
            comparing.is_compared, comparing.key_ranks = True, {} if self.is_compared else None
            comparing.key_order, comparing._expressions = "declared", {}
            self._comparing_generator = comparing
        return self._comparing_generator

    def generate_document(self, schema: Schema, name: str) -> Expr:
        expression = self.generate_value(schema, name)
        while self._pending:
            generator, rule, constraint, source = self._pending.popleft()
            rule.body = generator._generate_with_location(source, constraint, rule.name)
        return expression

    def generate_value(self, schema: Schema, name: str) -> Expr:
        """`name` is used for the rules of a schema that has no name."""
        expression = self._expressions.get(schema)
        if expression is not None:
            return expression
        name = schema.name or name
        constraints = self._solve_with_sibling_keys(schema)
        generator = self
        if self.is_compared and self.key_ranks is None and self._may_reorder_keys(constraints):
            generator = self.get_comparing_generator()
        options = [
            generator._generate_constraint(constraint, name, schema.source) for constraint in constraints
        ]
        expression = self._expressions[schema] = options[0] if len(options) == 1 else make_choice(options)
        return expression

    def generate_key(self, name: str) -> Expr:
        expression = self._keys.get(name)
        if expression is None:
            expression = self._keys[name] = encode_string(name)
        return expression

    def generate_key_variants(self, name: str) -> Expr:
        """Matches every encoding of `name` that `generate_extra_key` allows."""
        # Printable ASCII has one encoding, whose expression is already cached.
        is_plain = name.isascii() and name.isprintable()
        return self.generate_key(name) if is_plain else encode_string_variants(name)

    def generate_extra_key(self, constraint: StringConstraint) -> Expr:
        return generate_string(constraint, True)

    def _solve_with_sibling_keys(self, schema: Schema) -> Sequence[TypeConstraint]:
        constraints = self.solver.solve_schema(schema)
        if self.declared_keys_only and len(constraints) > 1 and not self.is_compared:
            return add_sibling_keys(constraints, self.solver)
        return constraints

    def _may_reorder_keys(self, constraints: Sequence[TypeConstraint]) -> bool:
        containers = [
            constraint
            for constraint in constraints
            if isinstance(constraint, ArrayConstraint | ObjectConstraint)
        ]
        if any(isinstance(constraint, ArrayConstraint) and constraint.contains for constraint in containers):
            return True
        return bool(self.solver.intersect_branch_pairs([Schema([constraint]) for constraint in containers]))

    def _generate_constraint(self, constraint: TypeConstraint, name: str, source: object) -> Expr:
        expression = self._expressions.get(constraint)
        if expression is None:
            if isinstance(constraint, ArrayConstraint | ObjectConstraint):
                expression = Rule(name)
                self._pending.append((self, expression, constraint, source))
            else:
                expression = self._generate_with_location(source, constraint, name)
            self._expressions[constraint] = expression
        return expression

    def _generate_with_location(self, source: object, constraint: TypeConstraint, name: str) -> Expr:
        try:
            self.solver.check_time()
            return self._generate_body(constraint, name)
        except UnlocatedError as error:
            error.attribute_to(source)
            raise
        except GrammarError as error:
            keyword = "multipleOf" if isinstance(constraint, NumberConstraint) else "pattern"
            raise UnlocatedError(f"{keyword} cannot be enforced: {error}", source) from None

    def _generate_body(self, constraint: TypeConstraint, name: str) -> Expr:
        match constraint:
            case ObjectConstraint():
                return self._generate_object(constraint, name)
            case ArrayConstraint():
                return self.punctuation.enclose_elements("[]", generate_array_items(constraint, name, self))
            case StringConstraint():
                return generate_string(constraint)
            case NumberConstraint():
                return generate_number(constraint, self.is_compared)
            case Constants(json_type="string"):
                return make_choice(map(encode_string, constraint.values))
            case Constants(json_type="number"):
                encodings = [encode_number(value, self.is_compared) for value in constraint.values]
                return make_choice(Literal(text) for texts in encodings for text in texts)
            case _:
                return make_choice(Literal(json.dumps(value)) for value in constraint.values)

    def _generate_object(self, constraint: ObjectConstraint, name: str) -> Expr:
        if (
            self.key_order != "declared"
            and (unordered := UnorderedMemberGenerator(constraint, name, self)).has_several_orders()
        ):
            return self.punctuation.enclose_unordered(unordered.generate_body())
        if needs_tracking(constraint):
            return self.punctuation.enclose_elements(
                "{}", TrackedMemberGenerator(constraint, name, self).generate_elements()
            )
        members = MemberGenerator(constraint, name, self).generate_elements()
        return self.punctuation.enclose_elements(
            "{}", Elements(members.non_empty, False) if constraint.minimum else members
        )


@cache
def _generate_unconstrained(punctuation: Punctuation) -> dict[Schema | TypeConstraint, Expr]:
    """Any value, and any value of each type. Most schemas need them, so they are generated once."""
    value = Rule("value")
    generator = CodeGenerator(punctuation, "declared", {ANYTHING: value})
    expressions: dict[Schema | TypeConstraint, Expr] = {
        constraint: generator.generate_document(Schema([constraint]), json_type)
        for json_type, constraint in ANY_BY_TYPE.items()
    }
    value.body = make_choice(expressions.values())
    return {**expressions, ANYTHING: value}
