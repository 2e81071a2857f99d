"""On every route, the chunks concatenate to the non-streaming response, and both match the SDK's types."""

import json
import re

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.support.fake_engine import format_tool_call
from tests.support.wire_validation import assert_matches_sdk_types, parse_events

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
MESSAGES = [{"role": "user", "content": "Hi"}]
TEXT = "Tromsø \u2028🙂 <tool 漢"
ARGUMENTS = '{"city": "Ås 🙂\\n\\"}"}'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "function", "name": "clock"}]
CUSTOM = {"type": "custom", "name": "note"}
CALLS = format_tool_call("weather", ARGUMENTS) + "\n" + format_tool_call("clock", "{}")
TURNS = [TEXT, "", CALLS, f"<think>\nHm, é.\n</think>\n\n{TEXT}\n{CALLS}", "<think>\né\n</think>\n\n"]

grouping = pytest.mark.parametrize("tokens_per_step", [1, 7])


def post_in_both_modes(fake_engine, path, body, text, typed=True):
    fake_engine.texts = [text, text]
    responses = [fake_engine.http.post(path, json=body | {"stream": stream}) for stream in (False, True)]
    for response in responses:
        assert response.status_code == 200, response.text
        if typed:
            assert_matches_sdk_types(path, response)
    return responses[0].json(), parse_events(responses[1])


def strip_ids(value):
    return json.loads(re.sub(r'"(id|call_id|created_at)": ("[^"]*"|\d+)', r'"\1": ""', json.dumps(value)))


def get_token_limits(fake_engine, text):
    """Returns token limits that truncate inside characters, markup, names and arguments, and None."""
    return [*range(1, len(fake_engine.encode(text)) + 1, 13), None]


def join_chat(chunks):
    """Accumulates `chunks` with the SDK."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.construct(**chunk))
    return state.current_completion_snapshot.to_dict()


def summarize_choice(choice):
    message = choice["message"]
    tool_calls = [call["function"] for call in message.get("tool_calls") or []] + [
        message.get("function_call")
    ]
    return (
        message["content"] or "",
        message.get("reasoning_content"),
        message.get("reasoning"),
        [(call["name"], call["arguments"]) for call in tool_calls if call],
        choice["finish_reason"],
        (choice.get("logprobs") or {}).get("content") or [],
    )


@grouping
@pytest.mark.parametrize("text", TURNS)
def test_chat(fake_engine, text, tokens_per_step):
    fake_engine.tokens_per_step = tokens_per_step
    for max_tokens in get_token_limits(fake_engine, text):
        body = {
            "messages": MESSAGES,
            "tools": TOOLS,
            "max_tokens": max_tokens,
            "n": 2,
            "explain": max_tokens is None or max_tokens < 30,
        }
        non_streaming, chunks = post_in_both_modes(
            fake_engine, CHAT, body | {"stream_options": {"include_usage": True}}, text
        )
        joined = join_chat(chunks)
        assert list(map(summarize_choice, joined["choices"])) == list(
            map(summarize_choice, non_streaming["choices"])
        )
        assert joined["usage"] == non_streaming["usage"]


def test_chat_response_has_reasoning_text_and_tool_calls(fake_engine):
    non_streaming, chunks = post_in_both_modes(
        fake_engine, CHAT, {"messages": MESSAGES, "tools": TOOLS}, TURNS[3]
    )
    tool_calls = [("weather", ARGUMENTS), ("clock", "{}")]
    assert summarize_choice(non_streaming["choices"][0]) == (
        TEXT,
        "Hm, é.",
        "Hm, é.",
        tool_calls,
        "tool_calls",
        [],
    )
    assert non_streaming["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    changes = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    openings = [call for call in changes if "id" in call or "type" in call or "name" in call["function"]]
    assert [(call["index"], call["function"]["name"]) for call in openings] == [(0, "weather"), (1, "clock")]
    assert openings[0]["id"] != openings[1]["id"]
    assert len(changes) > 10


def test_legacy_functions_return_function_call(fake_engine):
    body = {"messages": MESSAGES, "functions": TOOLS[:1], "function_call": {"name": "weather"}}
    non_streaming, chunks = post_in_both_modes(
        fake_engine, CHAT, body, format_tool_call("weather", ARGUMENTS)
    )
    expected = ("", None, None, [("weather", ARGUMENTS)], "function_call", [])
    assert (
        summarize_choice(non_streaming["choices"][0])
        == summarize_choice(join_chat(chunks)["choices"][0])
        == expected
    )
    history = [
        *MESSAGES,
        non_streaming["choices"][0]["message"],
        {"role": "function", "name": "weather", "content": "wet"},
    ]
    post_in_both_modes(fake_engine, CHAT, {"messages": history, "functions": TOOLS[:1]}, "Rain.")
    assert re.search("Ås.*wet", fake_engine.last_prompt, re.DOTALL)


def test_custom_tool_in_chat(fake_engine):
    text = format_tool_call("note", '{"input": "é\\n\\""}')
    # The SDK's type for a chunk knows no custom calls.
    non_streaming, chunks = post_in_both_modes(
        fake_engine, CHAT, {"messages": MESSAGES, "tools": [CUSTOM]}, text, typed=False
    )
    (call,) = (
        openai.types.chat.ChatCompletion.model_validate(non_streaming, strict=True)
        .choices[0]
        .message.tool_calls
    )
    changes = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert (
        (changes[0]["type"], changes[0]["custom"]["name"])
        == (call.type, call.custom.name)
        == ("custom", "note")
    )
    assert "".join(change["custom"]["input"] for change in changes) == call.custom.input == 'é\n"'


def check_events(events):
    """Each item is opened, built and closed before the next, and its pieces join to what it ends as."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first, second, *inner, last = events
    response = last["response"]
    assert [first["type"], second["type"]] == ["response.created", "response.in_progress"]
    assert (first["response"]["output"], last["type"]) == ([], f"response.{response['status']}")
    assert [event["output_index"] for event in inner] == sorted(event["output_index"] for event in inner)
    for index, item in enumerate(response["output"]):
        added, *own, done = (event for event in inner if event["output_index"] == index)
        assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
        assert done["item"] == item
        assert {added["item"]["id"], *(event["item_id"] for event in own)} == {item["id"]}
        part = item["content"][0] if "content" in item else item
        (field,) = part.keys() & {"text", "arguments", "input"}
        assert not added["item"].get(field) and not added["item"].get("content")
        pieces = [event for event in own if event["type"].endswith(".delta")]
        assert "".join(piece["delta"] for piece in pieces) == part[field]
        assert [entry for piece in pieces for entry in piece.get("logprobs", [])] == part.get("logprobs", [])
        assert [event[field] for event in own if field in event] == [part[field]]
    return response


@grouping
@pytest.mark.parametrize("text", [*TURNS, format_tool_call("note", '{"input": "é\\n"}')])
def test_responses(fake_engine, text, tokens_per_step):
    fake_engine.tokens_per_step = tokens_per_step
    for max_tokens in get_token_limits(fake_engine, text):
        body = {"input": "Hi", "tools": [*TOOLS, CUSTOM], "max_output_tokens": max_tokens, "top_logprobs": 1}
        non_streaming, events = post_in_both_modes(fake_engine, RESPONSES, body, text)
        assert strip_ids(check_events(events)) == strip_ids(non_streaming)
        assert non_streaming["status"] == ("incomplete" if max_tokens else "completed")


def test_response_has_reasoning_message_and_tool_call_items(fake_engine):
    non_streaming, _ = post_in_both_modes(
        fake_engine, RESPONSES, {"input": "Hi", "tools": TOOLS, "top_logprobs": 1}, TURNS[3]
    )
    reasoning, message, first, second = non_streaming["output"]
    (part,) = message["content"]
    assert (reasoning["content"][0]["text"], part["text"]) == ("Hm, é.", TEXT)
    assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode() == TEXT
    assert (first["name"], first["arguments"], second["name"]) == ("weather", ARGUMENTS, "clock")


@grouping
@pytest.mark.parametrize("stop", [None, "🙂 <", "漢字"])
def test_completions(fake_engine, stop, tokens_per_step):
    fake_engine.tokens_per_step = tokens_per_step
    for max_tokens in get_token_limits(fake_engine, TEXT):
        body = {"prompt": ["a", "b"], "max_tokens": max_tokens, "stop": stop, "explain": True}
        non_streaming, chunks = post_in_both_modes(fake_engine, "/v1/completions", body, TEXT)
        for choice in non_streaming["choices"]:
            pieces = [
                chunk_choice
                for chunk in chunks
                for chunk_choice in chunk["choices"]
                if chunk_choice["index"] == choice["index"]
            ]
            assert "".join(piece["text"] for piece in pieces) == choice["text"]
            for name, values in choice["logprobs"].items():
                assert [value for piece in pieces for value in piece["logprobs"][name]] == values
            assert pieces[-1]["finish_reason"] == choice["finish_reason"]


@grouping
@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [({}, TEXT, "eos"), ({"stop": ["🙂 <"]}, "Tromsø \u2028", "word"), ({"n_predict": 6}, "Troms", "limit")],
)
def test_llama_cpps_route(fake_engine, fields, content, stop_type, tokens_per_step):
    fake_engine.tokens_per_step = tokens_per_step
    body = {"prompt": ["a", "xyz"], "n_probs": 1, "return_tokens": True, **fields}
    results, frames = post_in_both_modes(fake_engine, "/completion", body, TEXT, typed=False)
    assert [result["tokens_evaluated"] for result in results] == [1, 3]
    for result in results:
        *pieces, last = (frame for frame in frames if frame["index"] == result["index"])
        assert "".join(piece["content"] for piece in pieces) == result["content"] == content
        for name in ("tokens", "completion_probabilities"):
            assert [value for piece in pieces for value in piece[name]] == result[name]
        assert not any(piece["stop"] for piece in pieces)
        for ending in (result, last):
            assert (ending["stop"], ending["stop_type"]) == (True, stop_type)
            assert ending["stopping_word"] == fields.get("stop", [""])[0]
            assert ending["tokens_predicted"] == ending["timings"]["predicted_n"] == len(result["tokens"])


def test_failure_in_a_response_stream_reaches_the_sdk(fake_engine):
    fake_engine.texts, fake_engine.fails = ["Some text"], True
    with (
        openai.OpenAI(base_url=f"{fake_engine.url}/v1", api_key="unused") as sdk,
        pytest.raises(openai.APIError, match="It broke"),
    ):
        list(sdk.responses.create(model="any", input="Hi", stream=True))
