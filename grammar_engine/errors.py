"""The errors that this package raises."""


class GrammarError(ValueError):
    """A grammar is malformed, matches nothing, or exceeds a limit. The message names the cause."""


def get_line_and_column(text: str, offset: int) -> tuple[int, int]:
    """Both count from 1, and columns count characters."""
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)


class GrammarSourceError(GrammarError):
    """An error at a source location of a grammar's text."""

    def __init__(self, reason: str, line: int, column: int) -> None:
        super().__init__(reason, line, column)
        self.reason = reason
        self.line = line
        self.column = column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.reason}"


class GbnfError(GrammarSourceError):
    """An error in a GBNF text."""


class LarkError(GrammarSourceError):
    """An error in a Lark text."""


class NoSentenceError(GrammarError):
    """A grammar matches no text at all."""


class WorkLimitError(GrammarError):
    """One matcher step needed more work or memory than `limits` allows. The matcher is unchanged."""


class TokenBudgetError(GrammarError):
    """The shortest valid text has more than `token_count` tokens."""

    def __init__(self, token_count: int, needed_count: int | None) -> None:
        super().__init__(token_count, needed_count)
        self.token_count = token_count
        self.needed_count = needed_count  # None if it exceeds both 4,096 and `token_count`

    def __str__(self) -> str:
        needed = "more" if self.needed_count is None else self.needed_count
        return f"token_count is {self.token_count}, and the shortest valid text needs {needed} tokens"
