"""Every limit on a request, other than the model's context. `docs/guides/limits.md` states them."""

MAX_HEAD_BYTES = 64 * 2**10  # the URL and headers
MAX_BODY_BYTES = 16 * 2**20
MAX_MESSAGES = 10_000
MAX_CHOICES = 128  # `n`
MAX_SEQUENCES = 1024  # prompts times `n`
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1000  # in one stop string
MAX_UNBROKEN_CHARACTERS = 2**18  # without a word boundary, in /tokenize; they are tokenized in one call
MAX_TOP_LOGPROBS = 20
MAX_BUFFERED_LOGPROBS = 2_000_000  # that a request has sampled and not yet sent; each takes about 100 bytes
MAX_FIELDS = 200  # in the request, a message or the like; not in a schema or `logit_bias`

MAX_OPEN_BODY_BYTES = 512 * 2**20  # of all open requests together
SMALL_BODY_BYTES = 256 * 2**10  # a body up to this size is accepted even above that total
MAX_STALL_SECONDS = 60  # for which a client may send none of its body, or read none of its response

# A compile starts in the first tier, and moves on when it has used that tier's seconds of processor time.
# The last tier's are the limit. Each tier has its own workers, so a compile never waits for a far slower one.
COMPILE_TIERS = [(0.1, 8), (2, 3), (30, 2)]  # seconds, workers
MAX_WAITING_COMPILES = 64  # for each tier but the first
MAX_COMPILE_BYTES = 2 * 2**30  # of memory, for one grammar or schema
# Of each of two caches, for quick and for slow compiles. The least recently used go first.
GRAMMAR_CACHE_BYTES = 32 * 2**20
GRAMMAR_CACHE_ENTRIES = 512
RESPONSE_STORE_BYTES = 256 * 2**20  # of /v1/responses; the least recently used go first

MAX_SAMPLES = 1000  # random sentences in one request
MAX_SAMPLED_CHARACTERS = 4_000_000  # in all of them
MAX_JSON_NODES = 500_000  # objects, arrays and strings in a body: building them holds the GIL
