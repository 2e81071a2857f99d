"""The fields of every generation request, and their conversion to a `GenerationSpec`."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, Field

from server.api.fields.cache import CacheFields
from server.api.fields.constraints import ConstraintFields
from server.api.fields.reasoning import ReasoningBudget, ReasoningFields
from server.api.fields.sampling import SamplingFields, TopLogprobCount
from server.api.fields.schemas import ANY_OBJECT
from server.api.fields.unsupported import check_extra_fields
from server.api.parsing import WireModel, make_field_error
from server.api.response_store import TenantStore
from server.chat.generation_spec import Conversation, GenerationSpec, Message, Prompt, ToolUse
from server.constraints.specs import AnyConstraint, Constraint


class Body(WireModel):
    """A top-level request body."""

    model_config = ConfigDict(extra="allow")
    unsupported_here: ClassVar[tuple[str, ...]] = ()  # fields that other routes ignore

    model: str | None = Field(None, description="Any name selects the loaded model.")

    @classmethod
    def read(cls, fields: Any, param: str = "") -> Self:
        body = super().read(fields, param)
        if body.model_extra:
            check_extra_fields(body.model_extra, cls.model_fields, cls.unsupported_here)
        return body


class StreamOptions(WireModel):
    include_usage: bool = False


class GenerationRequest(ConstraintFields, SamplingFields, CacheFields, Body):
    min_token_limit: ClassVar[int] = 1
    tokenizer_adds_bos: ClassVar[bool] = True

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    add_special_tokens: bool | None = Field(None, description="vLLM's field. Only its default is supported.")

    async def load_references(self, store: TenantStore) -> int:
        """Loads the stored items that the request references, for `to_spec`. Returns their size in bytes."""
        return 0

    def to_spec(self, tenant: str = "") -> GenerationSpec:
        """`tenant` identifies the API key of the request."""
        if self.add_special_tokens not in (None, self.tokenizer_adds_bos):
            reason = f"this route supports only {str(self.tokenizer_adds_bos).lower()}"
            raise make_field_error("add_special_tokens", reason, "unsupported_parameter")
        constraint = self.to_constraint()
        prompts = self._build_prompts(constraint)
        return GenerationSpec(
            prompts,
            self.to_sampling(self._get_top_logprob_count(), self.min_token_limit),
            constraint,
            self.get_choices_per_prompt(len(prompts)),
            json_style=self.get_json_style(),
            stop_strings=tuple(stop for stop in self.stop if stop),
            stop_tokens=frozenset(self.stop_token_ids),
            include_stop=self.include_stop_str_in_output or self.no_stop_trim,
            echo=self._is_echo_enabled(),
            ignore_eos=self.ignore_eos,
            omitted_sampling_fields=self.get_omitted_sampling_fields(),
            cache_namespace=self.compute_cache_namespace(tenant),
        )

    def get_renamed_fields(self) -> dict[str, str]:
        """Maps the field names in the errors of `server.chat` to this request's names."""
        limit = self.get_token_limit()
        return {"max_tokens": limit[0]} if limit else {}

    @abstractmethod
    def _build_prompts(self, constraint: AnyConstraint | None) -> list[Prompt]: ...

    def _get_top_logprob_count(self) -> int | None:
        return None

    def _is_echo_enabled(self) -> bool:
        return False


class ConversationRequest(ReasoningFields, GenerationRequest):
    """The fields that chat, responses and messages share."""

    tokenizer_adds_bos = False  # the chat template writes it

    documents: list[dict[str, Any]] = Field([], fail_fast=True, description="For the chat template.")
    top_logprobs: TopLogprobCount = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_budget_tokens: ReasoningBudget = Field(
        -1, description="llama.cpp's name for `max_thinking_tokens`."
    )

    def get_reasoning_budget(self) -> int | None:
        budget = super().get_reasoning_budget()
        if self.reasoning_budget_tokens < 0:
            return budget
        if budget not in (None, self.reasoning_budget_tokens):
            raise make_field_error(
                "reasoning_budget_tokens", f"another field sets the reasoning budget to {budget}"
            )
        return self.reasoning_budget_tokens

    def get_template_kwargs(self) -> dict[str, Any]:
        variables = super().get_template_kwargs()
        if self.documents and variables.setdefault("documents", self.documents) != self.documents:
            raise make_field_error("documents", "it differs from `chat_template_kwargs.documents`")
        return variables

    @abstractmethod
    def to_tool_use(self) -> ToolUse | None: ...

    @abstractmethod
    def _build_messages(self) -> list[Message]: ...

    def to_conversation(self, constraint: AnyConstraint | None) -> Conversation:
        is_schema = isinstance(constraint, Constraint) and constraint.kind == "schema"
        schema = constraint.source if isinstance(constraint, Constraint) and is_schema else None
        return Conversation(
            self._build_messages(),
            None if schema == ANY_OBJECT else schema,
            self.get_schema_description(),
            self.to_tool_use(),
            self.get_template_kwargs(),
            self.is_reasoning_enabled(),
            self.get_reasoning_budget(),
            self.add_generation_prompt,
            self.continue_final_message,
        )

    def _build_prompts(self, constraint: AnyConstraint | None) -> list[Prompt]:
        return [self.to_conversation(constraint)]
