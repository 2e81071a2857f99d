"""The shipped grammars. The first comment of each file states its coverage."""

from functools import cache
from importlib.resources import files

from grammar_engine import Grammar

_SUFFIX = ".gbnf"


def names() -> list[str]:
    filenames = (file.name for file in files(__name__).iterdir())
    return sorted(name.removesuffix(_SUFFIX) for name in filenames if name.endswith(_SUFFIX))


def read(name: str) -> str:
    """The grammar's GBNF text."""
    if name not in names():
        raise ValueError(f"there is no grammar named {name!r}; there are {', '.join(names())}")
    return files(__name__).joinpath(name + _SUFFIX).read_text("utf-8")


@cache
def load(name: str) -> Grammar:
    return Grammar.from_gbnf(read(name))
