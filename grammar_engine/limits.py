"""All limits on a grammar's size and a matcher's work. `docs/guides/limits.md` lists them for users."""

MAX_GBNF_CHARACTERS = 4_000_000
MAX_GBNF_NESTING = 200  # depth of groups and repetitions
MAX_TOKEN_TERMINALS = 256  # distinct terminals; each needs a bitmask over the vocabulary
# Expressions plus bytes of literal text. A grammar of this size fills half of the arena's nodes.
MAX_GRAMMAR_SIZE = 1_000_000
MAX_COUNT = 2_000_000_000  # the largest repetition bound; a larger maximum is treated as unbounded
MAX_AUTOMATON_TABLE = 2_000_000  # an automaton's states times its minimum length
MAX_LEFT_RECURSION_TERMS = 200_000  # terms built while rewriting left recursion
MAX_PRINTED_STATES = 50_000  # rules that `to_gbnf` writes for one automaton
MAX_SAMPLE_CHARACTERS = 1_000_000  # for the shortest sentence of a grammar in `sentences`

# The work of one mask or one advance. A unit is one node of the token trie, a few nanoseconds.
MAX_STEP_WORK = 50_000_000
MAX_ENDING_BYTES = 2_000_000  # of `shortest_ending`; bounded by the scratch buffers

MAX_TOKENS = 1 << 20
MAX_TOKEN_BYTES = 30_000
MAX_VOCABULARY_BYTES = 1 << 23  # all tokens together
MAX_TRIE_NODES = 1 << 21

# The arena of one vocabulary: at most 360 MB, committed by the OS on first use. When a region is full, a
# garbage collection clears the caches and frees unreachable states. The initial capacity is a quarter of
# the maximum, and doubles only if a collection frees too little.
INITIAL_CAPACITY_SHIFT = 2
ARENA_NODES = 1 << 21
ARENA_LIST_WORDS = 1 << 23
ARENA_CACHE_WORDS = 48 << 20
LOADED_GRAMMARS = 4096  # start states that an arena caches
