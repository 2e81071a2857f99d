"""The public error, and its internal form without a JSON pointer."""

from collections.abc import Iterator
from typing import Any

from grammar_engine.errors import GrammarError

Path = tuple[str | int, ...]


class SchemaError(GrammarError):
    """A schema is invalid, is unsatisfiable, cannot be enforced, or exceeds a limit."""

    def __init__(self, reason: str, pointer: str = "#") -> None:
        super().__init__(reason, pointer)
        self.reason = reason
        self.pointer = pointer

    def __str__(self) -> str:
        return f"{self.reason} (at {self.pointer})"


class UnlocatedError(Exception):
    """Becomes a `SchemaError`. It references the subschema, so that pointers are built only on failure."""

    def __init__(self, reason: str, subschema: object = None, *path: str | int) -> None:
        self.reason = reason
        self.subschema = subschema
        self.path = path

    def attribute_to(self, subschema: object) -> None:
        """Sets the error's location, unless a more specific one is set."""
        if self.subschema is None:
            self.subschema = subschema

    def resolve_location(self, document: object) -> SchemaError:
        steps = (*find_path(self.subschema, document), *self.path)
        escaped = (str(step).replace("~", "~0").replace("/", "~1") for step in steps)
        return SchemaError(self.reason, "/".join(("#", *escaped)))


def find_path(part: object, document: object) -> Path:
    """Returns the path of the container `part` in `document`, by identity, or () if it is absent."""
    return next((path for path, container in iterate_containers(document) if container is part), ())


def iterate_containers(document: object) -> Iterator[tuple[Path, Any]]:
    """Every object and array, once, with its path."""
    seen = set()
    found: list[tuple[Path, Any]] = [((), document)]
    for path, value in found:
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            yield path, value
            members = value.items() if isinstance(value, dict) else enumerate(value)
            found += [((*path, key), member) for key, member in members]
