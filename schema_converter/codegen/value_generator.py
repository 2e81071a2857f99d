"""The interface through which array and object generators generate their items and members."""

from typing import Protocol

from grammar_engine.expressions import Expr
from schema_converter.codegen.punctuation import Punctuation
from schema_converter.normalizer.solver import Solver
from schema_converter.type_constraints import Schema, StringConstraint


class ValueGenerator(Protocol):
    """`CodeGenerator` implements it, and documents its attributes."""

    solver: Solver
    punctuation: Punctuation
    key_order: str
    declared_keys_only: bool
    is_compared: bool
    key_ranks: dict[str, int] | None

    def generate_value(self, schema: Schema, name: str) -> Expr: ...

    def generate_key(self, name: str) -> Expr: ...

    def generate_key_variants(self, name: str) -> Expr: ...

    def generate_extra_key(self, constraint: StringConstraint) -> Expr: ...

    def get_comparing_generator(self) -> "ValueGenerator": ...
