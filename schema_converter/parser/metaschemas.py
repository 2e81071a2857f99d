"""The metaschemas that ship with `jsonschema-specifications`."""

from typing import Any


def find_metaschema(uri: str) -> tuple[str, dict[str, Any]] | None:
    """The canonical URI and the JSON of the metaschema at `uri`, whose scheme may be http or https."""
    # The import reads 20 files, which most processes never need.
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]

    scheme, _, location = uri.partition("://")
    if scheme in ("http", "https"):
        for candidate in (f"http://{location}", f"https://{location}"):
            if candidate in REGISTRY:
                return candidate, REGISTRY.contents(candidate)
    return None
