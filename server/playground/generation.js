// The Generate card: streams a response, and shows the request as code.

import { callApi, needsKey, streamChat } from "./api.js";
import { byId, showStatus } from "./dom.js";
import { formatCurl, formatJson, formatPython } from "./request.js";
import { TokenView } from "./tokens.js";

const SNIPPETS = { curl: formatCurl, python: formatPython };
const EXPLAINED_STREAM = { stream: true, stream_options: { include_usage: true }, logprobs: true, explain: true };

const form = byId("generation");
const status = byId("generation-status");
const tokens = new TokenView();
const server = { model: "any", needsKey: false };
let running = null;

function readRequest(grammar) {
  const settings = { temperature: byId("temperature").valueAsNumber, max_tokens: byId("max-tokens").valueAsNumber };
  if (byId("finish-in-time").checked) settings.finish_in_time = true;
  return { ...server, ...grammar, prompt: byId("prompt").value, settings };
}

async function generate(request) {
  running = new AbortController();
  byId("generate").textContent = "Stop";
  tokens.clear();
  showStatus(status, "", "Generating…");
  try {
    let reason, usage;
    for await (const chunk of streamChat(formatJson(request, EXPLAINED_STREAM), running.signal)) {
      tokens.add(chunk.choices[0]?.logprobs?.content ?? []);
      reason ??= chunk.choices[0]?.finish_reason;
      usage ??= chunk.usage;
    }
    if (reason === "stop") showStatus(status, "good", `Valid, in ${usage.completion_tokens} tokens`);
    else showStatus(status, "bad", `Cut short after ${usage.completion_tokens} tokens`);
  } catch (error) {
    if (running.signal.aborted) showStatus(status, "", "Stopped");
    else showStatus(status, "bad", error.message);
  } finally {
    running = null;
    byId("generate").textContent = "Generate";
  }
}

function showSnippet(language, request) {
  try {
    byId("snippet").textContent = SNIPPETS[language](request);
    byId("copy-status").textContent = "";
    byId("snippet-dialog").showModal();
  } catch (error) {
    showStatus(status, "bad", error.message);
  }
}

async function copySnippet() {
  try {
    await navigator.clipboard.writeText(byId("snippet").textContent);
    byId("copy-status").textContent = "Copied";
  } catch {
    // Only https and localhost have a clipboard.
    getSelection().selectAllChildren(byId("snippet"));
    byId("copy-status").textContent = "Selected: copy it with your keyboard";
  }
}

async function describeServer() {
  const [model] = (await callApi("models")).data;
  byId("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString("en")} tokens of context`;
  Object.assign(server, { model: model.id, needsKey: await needsKey() });
}

// `readGrammar` gives the `kind` and `source` in the editor.
export function startGeneration(readGrammar) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else generate(readRequest(readGrammar()));
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    if (event.key === "Escape" && !byId("snippet-dialog").open) running?.abort();
  });
  for (const button of form.querySelectorAll("[data-snippet]")) {
    button.addEventListener("click", () => {
      if (form.reportValidity()) showSnippet(button.dataset.snippet, readRequest(readGrammar()));
    });
  }
  byId("copy").addEventListener("click", copySnippet);
  describeServer().catch((error) => showStatus(status, "bad", error.message));
}
