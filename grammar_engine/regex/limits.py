"""Limits on the work that one regular expression may cause."""

# Groups inside one another.
MAX_GROUP_DEPTH = 50
# Nodes of a nondeterministic automaton, in which `x{m,n}` is n copies of x.
MAX_NFA_NODES = 200_000
# States of a deterministic automaton before it is minimized.
MAX_DFA_STATES = 20_000
# Thread transitions while building one DFA or matching one text.
MAX_THREAD_STEPS = 2_000_000
