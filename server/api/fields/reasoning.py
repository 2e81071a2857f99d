"""The request fields for reasoning, and the other chat template variables."""

from typing import Annotated, Any, Literal

from pydantic import Field

from server.api.parsing import WireModel

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ReasoningBudget = Annotated[int, Field(ge=-1)]  # -1 is llama.cpp's "unlimited"


class Reasoning(WireModel):
    """`effort` is the Responses API's. OpenRouter's clients add the other two."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: ReasoningBudget = -1


class ReasoningFields(WireModel):
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning: Reasoning = Field(default_factory=Reasoning)
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    max_thinking_tokens: ReasoningBudget = -1
    thinking_token_budget: ReasoningBudget = Field(-1, description="vLLM's name for `max_thinking_tokens`.")
    thinking_budget_tokens: ReasoningBudget = Field(-1, description="llama.cpp's name for it.")

    def get_reasoning_effort(self) -> Effort | None:
        return self.reasoning_effort or self.reasoning.effort

    def is_reasoning_enabled(self) -> bool | None:
        effort = self.get_reasoning_effort()
        flags = (self.enable_thinking, self.reasoning.enabled, effort and effort != "none")
        return next((bool(flag) for flag in flags if flag is not None), None)

    def get_reasoning_budget(self) -> int | None:
        alias_budget = self.get_aliased_value(
            "max_thinking_tokens", "thinking_token_budget", "thinking_budget_tokens"
        )
        return next((budget for budget in (alias_budget, self.reasoning.max_tokens) if budget >= 0), None)

    def get_template_kwargs(self) -> dict[str, Any]:
        """Some templates write the effort into the prompt."""
        effort = self.get_reasoning_effort()
        return (
            {"reasoning_effort": effort} if effort not in (None, "none") else {}
        ) | self.chat_template_kwargs
