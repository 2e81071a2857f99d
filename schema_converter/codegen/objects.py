"""Generates the members of an object: its named keys in order, then a run of extra keys per class."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from grammar_engine.expressions import (
    NOTHING,
    Choice,
    Concat,
    Distinct,
    Expr,
    Literal,
    Member,
    MemberList,
    Rule,
    Subset,
    Unordered,
    make_choice,
)
from schema_converter.codegen.declared_keys import has_enough_declared_keys, is_implicitly_open
from schema_converter.codegen.punctuation import Elements
from schema_converter.codegen.strings import exclude_texts
from schema_converter.codegen.value_generator import ValueGenerator
from schema_converter.normalizer.containers import get_member_schema
from schema_converter.normalizer.counting import count_values
from schema_converter.normalizer.keys import ANY_KEY, KeyClass, split_keys
from schema_converter.type_constraints import (
    ANYTHING,
    Constants,
    ObjectConstraint,
    Schema,
    StringConstraint,
    TypeConstraint,
)

# In declared order, more consecutive optional keys than this share one node. As nested choices, each key
# would slow down the preceding step.
_MAX_CHAINED_KEYS = 32


@dataclass(slots=True, eq=False)
class KeyRun:
    """Consecutive named keys that are generated as subsets."""

    required: Sequence[str]
    optional: Sequence[str]


class MemberGenerator:
    """For an object whose members do not depend on one another."""

    def __init__(self, constraint: ObjectConstraint, name: str, generator: ValueGenerator) -> None:
        self.constraint = constraint
        self.name = name
        self.generator = generator
        self.solver = generator.solver
        self.punctuation = generator.punctuation
        # Items that are compared may need undeclared keys to differ.
        self.avoids_extra_keys = (
            generator.declared_keys_only and not generator.is_compared and is_implicitly_open(constraint)
        )
        is_closed = (
            self.avoids_extra_keys
            and not constraint.excluded
            and has_enough_declared_keys(constraint, self.solver)
        )
        self.classes = [] if is_closed else self._compute_key_classes()
        self._extra_members: dict[KeyClass, Expr] = {}
        self._ordered_lists: dict[KeyRun, MemberList] = {}
        self.named = dict(constraint.properties)
        for key in self._list_undeclared_names():
            if key not in self.named:
                self.named[key] = get_member_schema(constraint, key, self.solver)
        if generator.key_ranks is not None and self.named:
            ranks = generator.key_ranks
            order = sorted(self.named, key=lambda key: ranks.setdefault(key, len(ranks)))
            self.named, self.classes = {key: self.named[key] for key in order}, []

    def _compute_key_classes(self) -> list[KeyClass]:
        return split_keys([(ANY_KEY, ANYTHING)], self.constraint.extras, self.solver)

    def _list_undeclared_names(self) -> list[str]:
        return [*self.constraint.required]

    def generate_elements(self) -> Elements:
        """Extra keys may also come first if no key is required, so they never delay a required key."""
        generator, punctuation, required = self.generator, self.punctuation, self.constraint.required
        named = punctuation.join_in_order(
            [
                (
                    (
                        generator.generate_key(slot),
                        punctuation.colon,
                        generator.generate_value(self.named[slot], slot),
                    ),
                    slot in required,
                )
                if isinstance(slot, str)
                else ((self.generate_ordered_run(slot, 1, None),), False)
                for slot in self.group_keys([*self.named])
            ]
        )
        if not self.classes:
            return named
        runs = [self.generate_extra_run(keys, value, 1, None) for keys, value in self.classes]
        extras = (
            make_choice(runs)
            if generator.is_compared or len(runs) == 1
            else punctuation.join_in_any_order(runs)
        )
        if extras is NOTHING:
            return named
        if named.non_empty is NOTHING:
            return Elements(extras, True) if named.is_nullable else named
        members: Expr = Concat((named.non_empty, punctuation.make_optional_tail(extras)))
        if named.is_nullable:
            first = (
                extras
                if generator.is_compared
                else Concat((extras, punctuation.make_optional_tail(named.non_empty)))
            )
            members = Choice((members, first))
        return Elements(members, named.is_nullable)

    def group_keys(self, keys: list[str]) -> list[str | KeyRun]:
        """Replaces each long sequence of optional `keys` with a run."""
        slots: list[str | KeyRun] = []
        for is_required, group in groupby(keys, self.constraint.required.__contains__):
            names = [*group]
            slots += names if is_required or len(names) <= _MAX_CHAINED_KEYS else [self.make_run(names)]
        return slots

    def make_run(self, keys: Collection[str]) -> KeyRun:
        required = self.constraint.required
        return KeyRun([key for key in keys if key in required], [key for key in keys if key not in required])

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.named)}

    def make_member_list(self, values: Mapping[str, Schema], is_ordered: bool) -> MemberList:
        generator, colon, positions = self.generator, self.punctuation.colon, self._positions
        members = [
            Member(encodings, Concat((colon, generator.generate_value(value, key))), positions[key])
            for key, value in values.items()
            if (encodings := _get_literal_texts(generator.generate_key(key)))
        ]
        return MemberList(members, is_ordered)

    def generate_ordered_run(self, run: KeyRun, minimum: int, maximum: int | None) -> Expr:
        """`minimum` to `maximum` of the optional keys of `run`, in declared order."""
        if run not in self._ordered_lists:
            self._ordered_lists[run] = self.make_member_list(
                {key: self.named[key] for key in run.optional}, True
            )
        members = self._ordered_lists[run]
        return Unordered(Subset(members, minimum, maximum), self.punctuation.comma)

    def generate_extra_run(self, keys: Schema, value: Schema, minimum: int, maximum: int | None) -> Expr:
        """Generates members with distinct keys of one class. A compared item has only one."""
        if (keys, value) not in self._extra_members:
            self._extra_members[keys, value] = self._generate_extra_member(keys, value)
        member = self._extra_members[keys, value]
        if not isinstance(member, Distinct):
            return member
        return Rule(f"{self.name}-extras", replace(member, minimum=minimum, maximum=maximum))

    def _generate_extra_member(self, keys: Schema, value: Schema) -> Expr:
        generator, named_keys = self.generator, self._list_named_keys(keys)
        key = make_choice(
            [self._generate_keys(constraint, named_keys) for constraint in self.solver.solve_schema(keys)]
        )
        if key is NOTHING or (named_keys and keys is not ANY_KEY and not self.has_extra_keys(keys, 1)):
            return NOTHING
        after = Concat((self.punctuation.colon, generator.generate_value(value, f"{self.name}-value")))
        if generator.is_compared:
            return Concat((key, after))
        encodings = [generator.generate_key_variants(name) for name in named_keys]
        return Distinct(key, after, self.punctuation.comma, make_choice(encodings))

    def _generate_keys(self, constraint: TypeConstraint, named_keys: Collection[str]) -> Expr:
        if isinstance(constraint, Constants):
            return make_choice(
                [self.generator.generate_key(name) for name in constraint.values if name not in self.named]
            )
        assert isinstance(constraint, StringConstraint)
        return self.generator.generate_extra_key(
            exclude_texts(constraint, named_keys) if self.generator.is_compared else constraint
        )

    def _list_named_keys(self, keys: Schema) -> Collection[str]:
        return (
            self.named
            if keys is ANY_KEY
            else [name for name in self.named if self.solver.has_key(keys, name)]
        )

    def has_extra_keys(self, keys: Schema, count: int) -> bool:
        needed = count + len(self._list_named_keys(keys))
        return count_values(keys, needed, self.solver) >= needed


def _get_literal_texts(key: Expr) -> list[str]:
    options = key.options if isinstance(key, Choice) else [key]
    return [option.text for option in options if isinstance(option, Literal)]
