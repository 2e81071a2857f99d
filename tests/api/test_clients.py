"""Client libraries as people set them up, with only the base URL changed, on a real model.

The model is too small to decide well when to call a tool. So first turns ask for a call, schemas are
bounded, and decoding is greedy. The last tests leave the choice to a fake engine.
"""

import asyncio
import json
from typing import Literal

import instructor
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langchain_openai import OpenAI as LangChainCompletions
from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel, Field
from pydantic_ai import Agent, NativeOutput

from tests.support.fake_engine import format_tool_call

both_stream_modes = pytest.mark.parametrize("streamed", [False, True], ids=["non-streaming", "streaming"])

# LangChain causes both warnings in the OpenAI SDK.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings", "ignore:deprecated")

QUESTION = "How many crates are in Oslo?"
MESSAGES = [{"role": "user", "content": QUESTION}]
Depot = Literal["Oslo", "Tromsø"]


class Stock(BaseModel, extra="forbid"):
    depot: Depot
    crates: int = Field(ge=0, le=9)


class CountCrates(BaseModel):
    """Count the crates in a depot."""

    depot: Depot


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    for variable in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2", "OPENAI_API_BASE"):
        monkeypatch.delenv(variable, raising=False)


@both_stream_modes
def test_openai_chat(client, streamed):
    def send_request(messages, **options):
        options |= {"model": "any", "messages": messages, "temperature": 0, "response_format": Stock}
        options |= {"tools": [pydantic_function_tool(CountCrates)], "parallel_tool_calls": False}
        if not streamed:
            return client.chat.completions.parse(**options).choices[0]
        with client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    first = send_request(MESSAGES, tool_choice="required")
    (call,) = first.message.tool_calls
    assert (first.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", CountCrates)
    result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
    assert isinstance(
        send_request([*MESSAGES, first.message, result], tool_choice="none").message.parsed, Stock
    )


@both_stream_modes
def test_openai_responses(client, streamed):
    def send_request(items, **options):
        options |= {"model": "any", "input": items, "temperature": 0, "text_format": Stock}
        options |= {"tools": [pydantic_function_tool(CountCrates)], "parallel_tool_calls": False}
        if not streamed:
            return client.responses.parse(**options)
        with client.responses.stream(**options) as stream:
            return stream.get_final_response()

    first = send_request(QUESTION, tool_choice="required")
    (call,) = first.output
    assert isinstance(call.parsed_arguments, CountCrates)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
    by_id = send_request([result], previous_response_id=first.id, tool_choice="none")
    in_full = send_request([*MESSAGES, *first.output, result], tool_choice="none")
    assert isinstance(by_id.output_parsed, Stock)
    assert by_id.usage.input_tokens == in_full.usage.input_tokens


@both_stream_modes
def test_instructor(streamed):
    patched = instructor.from_openai(OpenAI())
    options = {"model": "any", "messages": MESSAGES, "response_model": Stock, "temperature": 0}
    result = list(patched.create_partial(**options))[-1] if streamed else patched.create(**options)
    assert Stock.model_validate(result.model_dump())


def test_instructor_asks_again_with_the_failed_call_in_the_history():
    attempts = []

    class SecondTry(Stock):
        def model_post_init(self, context):
            attempts.append(self)
            if len(attempts) == 1:
                raise ValueError("Count again.")

    patched = instructor.from_openai(OpenAI())
    result = patched.create(model="any", messages=list(MESSAGES), response_model=SecondTry, temperature=0)
    assert (len(attempts), result.depot) == (2, attempts[1].depot)


def run_chain(chain, messages, streamed):
    if not streamed:
        return chain.invoke(messages)
    first, *others = chain.stream(messages)
    return others[-1] if others and isinstance(first, Stock) else sum(others, first)


@both_stream_modes
@pytest.mark.parametrize("use_responses_api", [None, True], ids=["chat", "responses"])
def test_langchain(streamed, use_responses_api):
    @tool
    def count_crates(depot: Depot) -> int:
        """Count the crates in a depot."""
        return 7

    model = ChatOpenAI(model="any", temperature=0, use_responses_api=use_responses_api)
    messages = [HumanMessage(QUESTION)]
    calling = run_chain(model.bind_tools([count_crates], tool_choice="count_crates"), messages, streamed)
    (call,) = calling.tool_calls
    messages += [calling, count_crates.invoke(call)]
    assert messages[-1].content == "7"
    assert isinstance(run_chain(model.with_structured_output(Stock), messages, streamed), Stock)


def test_langchain_completions():
    model = LangChainCompletions(model="any", temperature=0, max_tokens=2)
    assert model.invoke("The capital of France is").startswith(" Paris")


def run_agent(agent, streamed):
    async def run():
        async with agent:
            if not streamed:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    return asyncio.run(run())


@both_stream_modes
def test_pydantic_ai_native_output(streamed):
    agent = Agent("openai:any", output_type=NativeOutput(Stock), model_settings={"temperature": 0})
    assert isinstance(run_agent(agent, streamed), Stock)


@both_stream_modes
@pytest.mark.parametrize("model", ["openai:any", "openai-chat:any"])
def test_pydantic_ai_tool_loop(model, streamed):
    queried_depots = []

    def settings(context):
        tool_name = "final_result" if queried_depots else "count_crates"
        named = {"type": "function", "name": tool_name}
        return {"temperature": 0, "extra_body": {"tool_choice": named}}

    agent = Agent(model, output_type=Stock, model_settings=settings)

    @agent.tool_plain
    def count_crates(depot: Depot) -> str:
        """Count the crates in a depot."""
        queried_depots.append(depot)
        return json.dumps({"crates": 7})

    assert isinstance(run_agent(agent, streamed), Stock)
    assert len(queried_depots) == 1


@both_stream_modes
@pytest.mark.parametrize("model", ["openai:any", "openai-chat:any"])
def test_pydantic_ai_with_reasoning_parallel_calls_and_an_content(fake_engine, monkeypatch, model, streamed):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{fake_engine.url}/v1")
    tool_calls = "\n".join(
        format_tool_call("count_crates", f'{{"depot": "{depot}"}}') for depot in ("Oslo", "Tromsø")
    )
    fake_engine.texts = [
        f"<think>Both.</think>{tool_calls}",
        '<think>So.</think>{"depot": "Tromsø", "crates": 6}',
    ]
    agent = Agent(model, output_type=NativeOutput(Stock))

    @agent.tool_plain
    def count_crates(depot: Depot) -> str:
        return f"{len(depot)} crates"

    assert run_agent(agent, streamed) == Stock(depot="Tromsø", crates=6)
    assert "4 crates" in fake_engine.last_prompt and "6 crates" in fake_engine.last_prompt


# From here on, clients use their default settings. A real model gives typed output, and the fake engine gives
# tool calls.

STOCK = Stock(depot="Oslo", crates=7)
TOOL_LOOP = [format_tool_call("CountCrates", '{"depot": "Oslo"}'), STOCK.model_dump_json()]


def call_openai(messages, streamed, **options):
    options |= {"model": "any", "messages": messages, "response_format": Stock}
    if not streamed:
        return OpenAI().chat.completions.parse(**options).choices[0].message
    with OpenAI().chat.completions.stream(**options) as stream:
        return stream.get_final_completion().choices[0].message


def call_instructor(streamed):
    patched = instructor.from_openai(OpenAI())
    options = {"model": "any", "messages": list(MESSAGES), "response_model": Stock}
    result = list(patched.create_partial(**options))[-1] if streamed else patched.create(**options)
    return Stock.model_validate(result.model_dump())


TYPED_OUTPUT = {
    "openai": lambda streamed: call_openai(MESSAGES, streamed).parsed,
    "instructor": call_instructor,
    "langchain": lambda streamed: run_chain(
        ChatOpenAI(model="any").with_structured_output(Stock), QUESTION, streamed
    ),
    "pydantic-ai": lambda streamed: run_agent(Agent("openai:any", output_type=Stock), streamed),
}


@both_stream_modes
@pytest.mark.parametrize("name", TYPED_OUTPUT)
def test_typed_output_on_defaults(name, streamed):
    assert isinstance(TYPED_OUTPUT[name](streamed), Stock)


@pytest.fixture
def tool_loop_engine(fake_engine, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{fake_engine.url}/v1")
    fake_engine.texts = list(TOOL_LOOP)
    return fake_engine


@both_stream_modes
def test_openai_tool_loop_on_defaults(tool_loop_engine, streamed):
    tools = [pydantic_function_tool(CountCrates)]
    first = call_openai(MESSAGES, streamed, tools=tools)
    (call,) = first.tool_calls
    assert call.function.parsed_arguments == CountCrates(depot="Oslo")
    result = {"role": "tool", "tool_call_id": call.id, "content": "7 crates"}
    assert call_openai([*MESSAGES, first, result], streamed, tools=tools).parsed == STOCK
    assert "7 crates" in tool_loop_engine.last_prompt


@both_stream_modes
def test_langchain_tool_loop_on_defaults(tool_loop_engine, streamed):
    model = ChatOpenAI(model="any").bind_tools([CountCrates])
    first = run_chain(model, MESSAGES, streamed)
    (call,) = first.tool_calls
    assert (call["name"], call["args"]) == ("CountCrates", {"depot": "Oslo"})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "7 crates"}
    assert run_chain(model, [*MESSAGES, first, result], streamed).content == TOOL_LOOP[1]
    assert "7 crates" in tool_loop_engine.last_prompt


@both_stream_modes
def test_pydantic_ai_tool_loop_on_defaults(tool_loop_engine, streamed):
    tool_loop_engine.texts[1] = format_tool_call("final_result", TOOL_LOOP[1])
    agent = Agent("openai:any", output_type=Stock)

    @agent.tool_plain(name="CountCrates")
    def count_crates(depot: Depot) -> str:
        return f"7 crates in {depot}"

    assert run_agent(agent, streamed) == STOCK
    assert "7 crates in Oslo" in tool_loop_engine.last_prompt
