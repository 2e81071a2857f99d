"""Limits on the work that one schema may cause. Those of patterns are in `grammar_engine.regex.limits`."""

# Applicators (`allOf`, `anyOf`, `oneOf`, `not`, `if`) inside one another with no property or item between
# them, and levels of a `const` or `enum` value.
MAX_NESTING = 100
# Levels of properties and items that are searched for a contradiction. Deeper ones are detected later.
MAX_LOOKAHEAD = 12
# Alternatives of one subschema after its applicators are multiplied out.
MAX_ALTERNATIVES = 20_000
# Constraint intersections and generated automaton states, per schema. Plain subschemas cost none.
MAX_STEPS = 300_000
# States that track `contains` or `uniqueItems` in one array.
MAX_ARRAY_STATES = 5_000
# Sets of branches that one `unevaluatedProperties` or `unevaluatedItems` must distinguish.
MAX_UNEVALUATED_CASES = 1_024
# Patterns whose automaton is too large are limited to shorter strings, but not below this many characters.
MIN_REDUCED_LENGTH = 100
# Lengths that are tried for that, from the largest down.
MAX_REDUCED_LENGTH_ATTEMPTS = 3
# Processor time for one schema. Each automaton has its own limits; this one stops a schema of many.
MAX_SECONDS = 10

# Entries in each shared cache, and characters of patterns plus edges of automata in all of them.
MAX_CACHED_ENTRIES = 2_048
MAX_CACHED_SIZE = 400_000
