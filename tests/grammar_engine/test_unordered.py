"""`Unordered` in grammars that no schema produces."""

import pickle

from grammar_engine import Grammar
from grammar_engine.expressions import Choice, Concat, Literal, Member, MemberList, Rule, Subset, Unordered


def test_unordered_members_work_in_a_left_recursive_rule():
    members = MemberList([Member([key], Literal("1"), position) for position, key in enumerate("ab")])
    group = Unordered(Subset(members), Literal(","), Literal("."))
    rule = Rule("groups")
    rule.body = Choice((Concat((rule, Literal(";"), group)), group))
    grammar = pickle.loads(pickle.dumps(Grammar(rule)))
    valid_texts = ["", ";", "b1,a1.", "a1.;;b1,a1."]
    invalid_texts = [".", "a1", "a1,a1.", "a1.b1.", "a1.;b1,."]
    assert [text for text in valid_texts + invalid_texts if grammar.accepts(text)] == valid_texts
