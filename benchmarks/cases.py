"""Files of schemas with instances, such as MaskBench: `{name, schema, tests: [{valid, data}]}` a line."""

import json
import lzma
from collections.abc import Iterator
from pathlib import Path


def read_cases(path: Path) -> Iterator[dict]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        yield from map(json.loads, lines)


def serialize_instance(value: object) -> str:
    """Serializes as a model would. A lone surrogate can only be an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
