"""Builds a `GenerationSpec` from a prompt and the options of `gramserve generate`."""

from dataclasses import dataclass
from typing import Any

from server.api.protocols.chat import ChatRequest
from server.api.protocols.completions import CompletionRequest
from server.chat.generation_spec import Conversation, GenerationSpec
from server.constraints.specs import Constraint
from server.errors import RequestError

_CONSTRAINT_FIELDS = {"gbnf": "grammar", "schema": "json_schema", "regex": "regex"}


@dataclass(frozen=True, slots=True)
class SpecFactory:
    defaults: dict[str, Any]  # request fields
    constraint: Constraint | None  # for requests without a constraint
    system: str | None
    is_raw: bool

    def create_spec(self, fields: dict[str, Any]) -> GenerationSpec:
        """Raises RequestError."""
        fields = self.defaults | {name: value for name, value in fields.items() if value is not None}
        if isinstance(fields.get("prompt"), str) == ("messages" in fields):
            raise RequestError("Give either `prompt`, as a string, or `messages`.")
        is_chat = "messages" in fields or not self.is_raw
        if is_chat and "messages" not in fields:
            system = [{"role": "system", "content": self.system}] if self.system else []
            fields["messages"] = [*system, {"role": "user", "content": fields.pop("prompt")}]
        request = (ChatRequest if is_chat else CompletionRequest).read(fields)
        if self.constraint and not request.to_constraint():
            setattr(request, _CONSTRAINT_FIELDS[self.constraint.kind], self.constraint.source)
        spec = request.to_spec()
        has_tools = isinstance(spec.prompts[0], Conversation) and spec.prompts[0].tool_use
        if has_tools or spec.choices_per_prompt > 1 or spec.sampling.top_logprobs is not None:
            raise RequestError("A line produces one text. For `n`, tools or logprobs, use `gramserve serve`.")
        return spec
