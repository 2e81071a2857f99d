"""The fields that partition the prefix cache."""

import hashlib
import json
import secrets

from pydantic import Field

from server.api.parsing import WireModel


class CacheFields(WireModel):
    prompt_cache_key: str = Field("", description="Only requests with equal values share cached tokens.")
    cache_salt: str = Field("", description="vLLM's field with the same effect.")
    extra_key: str = Field("", description="SGLang's field with the same effect.")
    cache_prompt: bool = Field(True, description="If false, no cached token is shared with any request.")

    def compute_cache_namespace(self, tenant: str) -> bytes:
        """`tenant` identifies the API key. JSON delimits the parts, so different parts never collide."""
        if not self.cache_prompt:
            return secrets.token_bytes(32)
        parts = [tenant, self.prompt_cache_key, self.cache_salt, self.extra_key]
        return hashlib.sha256(json.dumps(parts).encode()).digest()
