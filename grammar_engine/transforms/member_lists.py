"""Encodes a `MemberList` as the numbers of a program entry, and decodes it."""

from collections.abc import Sequence

from grammar_engine.expressions import Expr, Member, MemberList, Rule, Subset


def encode_member_list(member_list: MemberList) -> list[int]:
    members = member_list.members
    numbers = [member_list.is_ordered, *[member.position for member in members]]
    for key, index in sorted([(key.encode(), i) for i, member in enumerate(members) for key in member.keys]):
        numbers += (index, len(key))
        numbers += key
    return numbers


def decode_member_list(values: Sequence[Expr], numbers: list[int]) -> MemberList:
    keys: list[list[str]] = [[] for _ in values]
    offset = 1 + len(values)
    while offset < len(numbers):
        key_end = offset + 2 + numbers[offset + 1]
        keys[numbers[offset]].append(bytes(numbers[offset + 2 : key_end]).decode())
        offset = key_end
    return MemberList(list(map(Member, keys, values, numbers[1:])), bool(numbers[0]))


def unwrap_rules(expression: Expr) -> Expr:
    while isinstance(expression, Rule):
        expression = expression.body
    return expression


def get_member_list(subset: Subset) -> MemberList:
    member_list = unwrap_rules(subset.members)
    assert isinstance(member_list, MemberList)
    return member_list
