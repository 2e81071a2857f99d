"""Generates the members of an object whose keys need not follow their declared order."""

from grammar_engine.expressions import (
    EMPTY,
    NOTHING,
    Concat,
    Expr,
    MemberList,
    Subset,
    make_choice,
    make_optional,
)
from schema_converter.codegen.objects import KeyRun
from schema_converter.codegen.tracked_objects import Move, Slot, TrackedMemberGenerator, needs_tracking
from schema_converter.codegen.value_generator import ValueGenerator
from schema_converter.type_constraints import ObjectConstraint, Schema


class UnorderedMemberGenerator(TrackedMemberGenerator):
    """Generates the body of an `Unordered`: the valid sets of members, each in declared order."""

    def __init__(self, constraint: ObjectConstraint, name: str, generator: ValueGenerator) -> None:
        super().__init__(constraint, name, generator)
        self._orders_required_keys = generator.key_order == "required"
        self._run_lists: dict[KeyRun, tuple[MemberList, MemberList]] = {}
        self._key_lists: dict[tuple[str, Schema], MemberList] = {}

    def has_several_orders(self) -> bool:
        """If not, the declared order is the same language, and cheaper to match."""
        if not self.named:
            return len(self.classes) > 1
        has_fixed_order = self._orders_required_keys and len(self.named) == len(self.constraint.required)
        return bool(self.classes) or not (has_fixed_order or len(self.named) == 1)

    def generate_body(self) -> Expr:
        if not needs_tracking(self.constraint) and self.constraint.minimum <= len(self.constraint.required):
            extras = [
                make_optional(self.generate_extra_run(keys, value, 1, None)) for keys, value in self.classes
            ]
            return Concat((*self._generate_subsets(self.make_run(self.named), 0, None), *extras))
        start, steps, is_accepting = self.plan_steps()
        rests: dict[object, Expr] = {
            end: EMPTY if accepts else NOTHING for end, accepts in is_accepting.items()
        }
        for slot, moves in reversed(steps):
            rests = {
                state: make_choice(
                    [self._generate_move(slot, move, rests[move.next_state]) for move in options]
                )
                for state, options in moves.items()
            }
        return rests[start]

    def group_keys(self, keys: list[str]) -> list[str | KeyRun]:
        return [self.make_run(keys)]

    def _generate_move(self, slot: Slot, move: Move, rest: Expr) -> Expr:
        if move.value is None or rest is NOTHING:
            return rest
        if isinstance(slot, KeyRun):
            return Concat((*self._generate_subsets(slot, move.minimum, move.maximum), Concat((rest,))))
        if isinstance(slot, str):
            if (slot, move.value) not in self._key_lists:
                is_ordered = self._orders_required_keys and slot in self.constraint.required
                members = self.make_member_list({slot: move.value}, is_ordered)
                self._key_lists[slot, move.value] = members
            return Concat((Subset(self._key_lists[slot, move.value], 1, 1), rest))
        return Concat((self.generate_extra_run(slot[0], move.value, move.minimum, move.maximum), rest))

    def _generate_subsets(self, run: KeyRun, minimum: int, maximum: int | None) -> list[Expr]:
        """All required keys of `run`, and `minimum` to `maximum` of its optional keys."""
        if run not in self._run_lists:
            required = {key: self.named[key] for key in run.required}
            others = {key: self.named[key] for key in run.optional}
            self._run_lists[run] = (
                self.make_member_list(required, self._orders_required_keys),
                self.make_member_list(others, False),
            )
        required_list, optional_list = self._run_lists[run]
        subsets: list[Expr] = [Subset(required_list, len(run.required))] if run.required else []
        return [*subsets, Subset(optional_list, minimum, maximum)] if run.optional else subsets
