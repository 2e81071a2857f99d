"""Imported by the fork server, so that every compile worker inherits these modules and their lazy tables.

A worker that built the tables itself would exceed the first tier's CPU time, and be replaced with its caches.
"""

import server.constraints.builders
import server.workbench.tasks  # noqa: F401
from schema_converter import schema_to_grammar

_WARM_UP_SCHEMAS = [{"pattern": r"(?i)^a\p{L}$"}, {"format": "email"}, {"format": "uri", "maxLength": 99}]

schema_to_grammar({"prefixItems": _WARM_UP_SCHEMAS}, "single_line")
