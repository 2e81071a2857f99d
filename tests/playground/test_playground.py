import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.server_process import ServerProcess, save_tiny_model, wait_until

MARKUP = "<img src=x onerror=alert(1)>"
# Every sequence that could terminate a string literal in a shell or in Python.
QUOTING_CHARACTERS = "it's '''\"\"\" $(exit 1) `exit 1` \\n é😀\\"


@contextmanager
def open_playground(browser, url, **options):
    """Fails on any script error, Content Security Policy violation, or request to another host."""
    with browser.new_context(**options) as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(120_000)
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
        page.goto(url)
        expect(page.locator("#source-status")).to_have_text("This schema is valid.")
        expect(page.locator("#model")).to_contain_text("tokens of context")
        yield page
        assert errors == []


@pytest.fixture
def page(browser, server):
    with open_playground(browser, server.url) as page:
        yield page


def write_grammar(page, gbnf):
    page.get_by_role("radiogroup").get_by_text("GBNF").click()
    page.fill("#source", gbnf)


def run_snippet(page, language, environment=None):
    """Returns the response's content."""
    page.get_by_role("button", name=language, exact=True).click()
    code = page.text_content("#snippet")
    page.keyboard.press("Escape")
    program = ["bash", "-c", code] if language == "curl" else [sys.executable, "-c", code]
    printed = subprocess.run(
        program, env=os.environ | (environment or {}), capture_output=True, check=True
    ).stdout
    if language == "curl":
        return json.loads(printed)["choices"][0]["message"]["content"]
    return printed.decode().removesuffix("\n")


def test_schema_shows_its_gbnf_and_error_locations(page):
    expect(page.locator("#gbnf")).to_contain_text("mathematician")
    page.fill("#source", '{\n  "title": "😀", "type": "str"\n}')
    expect(page.locator("#source-status")).to_contain_text("type 'str' is not one of")
    expect(page.locator(".line:nth-child(2) mark")).to_have_text('"')
    page.get_by_role("button", name="Line 2, column 25").click()
    page.keyboard.type("[")
    assert '"type": ["str"' in page.input_value("#source")

    page.fill("#source", '{"enum": ["tea"]}')
    expect(page.locator("#gbnf")).to_contain_text("tea")
    page.click("#edit-gbnf")
    page.reload()
    expect(page.locator("#source-status")).to_have_text("This grammar is valid.")
    assert "tea" in page.input_value("#source")

    page.select_option("#examples", "Review")
    page.select_option("#examples", "Your last edit")
    expect(page.locator("#source")).to_have_value('{"enum": ["tea"]}')


def test_shipped_grammar_checks_and_samples_texts(page):
    page.select_option("#examples", "chess")
    expect(page.locator("#source-status")).to_have_text("This grammar is valid.")
    page.fill("#text", "1. e9")
    expect(page.locator("#text-status")).to_contain_text("but found '9'")
    expect(page.locator("mark")).to_have_text("9")
    page.click("#sample")
    page.locator("#samples button").first.click()
    expect(page.locator("#text-status")).to_have_text("The grammar allows this text.")


def test_tokens_are_annotated_and_markup_is_escaped(page):
    write_grammar(page, f'root ::= "{MARKUP}😀 " [a-z]{{8}}')
    page.fill("#text", MARKUP + "<b>")
    page.click("#sample")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#generation-status")).to_contain_text("Valid")
    expect(page.locator("#samples button").first).to_contain_text(MARKUP)
    assert page.text_content("#output").startswith(f"{MARKUP}😀 ")
    assert page.locator("main img, main b").count() == 0
    assert page.locator("#output .forced").count() > 0

    page.focus("#output")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#output .selected.overruled")).to_have_text("<")
    expect(page.locator("#token-detail")).to_contain_text("< was forced by the grammar. The model wanted")


def test_stop_aborts_the_request_and_truncation_is_reported(page, http):
    write_grammar(page, "root ::= [a-z ]{100000}")
    page.fill("#max-tokens", "8000")
    page.click("#generate")
    page.locator("#output .token").first.wait_for()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#generation-status")).to_have_text("Stopped")
    wait_until(lambda: http.get("/health").json()["engine"]["running"] == 0)

    page.fill("#source", 'root ::= [a-z ]+ "§"')
    page.fill("#max-tokens", "5")
    page.click("#generate")
    expect(page.locator("#generation-status")).to_contain_text("Cut short")
    page.check("#finish-in-time")
    page.click("#generate")
    expect(page.locator("#generation-status")).to_contain_text("Valid")


def test_copied_requests_run_and_preserve_every_character(page):
    page.fill("#prompt", QUOTING_CHARACTERS)
    # JavaScript would put the key "1" first, and round the number.
    properties = {"b": {"const": 'it\'s \\ "$HOME"'}, "1": {"const": 2**53 + 1}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["b", "1"],
        "additionalProperties": False,
    }
    page.fill("#source", json.dumps(schema, indent=2))
    for language in ("curl", "Python"):
        document = json.loads(run_snippet(page, language))
        assert list(document.items()) == [(name, value["const"]) for name, value in properties.items()]
    write_grammar(page, f"root ::= {json.dumps(QUOTING_CHARACTERS, ensure_ascii=False)}")
    page.check("#finish-in-time")
    assert run_snippet(page, "curl") == run_snippet(page, "Python") == QUOTING_CHARACTERS


def test_narrow_viewport_has_no_horizontal_overflow(page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.fill("#text", "x" * 500)
    assert page.locator("html").evaluate("html => html.scrollWidth") == 340


@pytest.mark.extended
def test_playground_works_with_an_api_key(browser, tmp_path):
    with ServerProcess(tmp_path, *save_tiny_model(tmp_path), "--api-key", "test-key") as server:
        server.wait_until_serving()
        with open_playground(
            browser, server.url, http_credentials={"username": "", "password": "test-key"}
        ) as page:
            write_grammar(page, 'root ::= "open"')
            page.click("#generate")
            expect(page.locator("#output")).to_have_text("open")
            for language in ("curl", "Python"):
                assert run_snippet(page, language, {"GRAMSERVE_API_KEY": "test-key"}) == "open"
                assert "test-key" not in page.text_content("#snippet")
