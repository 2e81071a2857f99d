// The grammar's editor, and all that follows it as one types: errors, GBNF and validation of a text.

import { callApi } from "./api.js";
import { createButton, byId, createElement, showStatus } from "./dom.js";
import { Editor, renderSource } from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { startGeneration } from "./generation.js";

const DEBOUNCE_MS = 200;
const SAMPLE_COUNT = 3;
const STORAGE_KEY = "gramserve-playground";
const KIND_NAMES = { schema: "JSON Schema", grammar: "GBNF", regex: "Regular expression" };

// One draft for each kind, kept for as long as the tab is open.
const getFirstExample = (kind) => EXAMPLES.find((example) => example.kind === kind);
const state = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {
  kind: "schema",
  drafts: Object.fromEntries(Object.keys(KIND_NAMES).map((kind) => [kind, { ...getFirstExample(kind) }])),
};
const getDraft = () => state.drafts[state.kind];
const getGrammarField = () => ({ [state.kind]: getDraft().source });
const saveState = () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));

// Runs `work` after a delay, and aborts the previous run.
function debounceRequest(status, work) {
  let controller;
  return (delay = 0) => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    const report = (error) => signal.aborted || showStatus(status, "bad", error.message);
    setTimeout(() => signal.aborted || work(signal).catch(report), delay);
  };
}

function showDiagnostic(editor, status, diagnostic) {
  editor.mark(diagnostic);
  const locationButton = diagnostic.line ? [createButton(`Line ${diagnostic.line}, column ${diagnostic.column}`, () => editor.goTo(diagnostic))] : [];
  showStatus(status, "bad", ...locationButton, diagnostic.message);
}

let gbnf = null;

const checkGrammar = debounceRequest(byId("source-status"), async (signal) => {
  const field = getGrammarField();
  const { problem } = await callApi("grammars/check", field, signal);
  if (problem) return showDiagnostic(source, byId("source-status"), problem);
  showStatus(byId("source-status"), "good", `This ${state.kind} is valid.`);
  if (state.kind === "grammar") return;
  // A valid schema may still be too large to print.
  const converted = await callApi("grammars/convert", field, signal).catch((error) => error);
  if (!signal.aborted) showGbnf(converted.grammar ?? null, converted.grammar ?? `# ${converted.message}`);
});

function showGbnf(grammar, shown) {
  gbnf = grammar;
  byId("edit-gbnf").disabled = gbnf === null;
  byId("gbnf").classList.toggle("stale", shown === undefined);
  if (shown !== undefined) renderSource(byId("gbnf"), shown.trimEnd(), "grammar");
}

const checkText = debounceRequest(byId("text-status"), async (signal) => {
  const status = byId("text-status");
  if (!text.text) return showStatus(status, "");
  const { problem, mismatch } = await callApi("grammars/check", { ...getGrammarField(), text: text.text }, signal);
  if (mismatch) return showDiagnostic(text, status, mismatch);
  text.mark(null);
  if (problem) showStatus(status, "", "Mend the grammar first.");
  else showStatus(status, "good", "The grammar allows this text.");
});

const generateSamples = debounceRequest(byId("text-status"), async (signal) => {
  const { texts } = await callApi("grammars/sample", { ...getGrammarField(), count: SAMPLE_COUNT }, signal);
  const selectSample = (sample) => () => {
    text.text = sample;
    checkText();
  };
  byId("samples").replaceChildren(...texts.map((sample) => createElement("li", "", createButton(sample, selectSample(sample)))));
});

function onGrammarChange(delay) {
  showGbnf(null);
  byId("samples").replaceChildren();
  checkGrammar(delay);
  checkText(delay);
  saveState();
}

const text = new Editor(byId("text"), () => checkText(DEBOUNCE_MS));
const source = new Editor(byId("source"), () => {
  Object.assign(getDraft(), { source: source.text, isEdited: true });
  byId("examples").selectedIndex = 0;
  onGrammarChange(DEBOUNCE_MS);
});

// An edited draft that `changes` replace can be restored from the list of examples.
function openDraft(kind, changes) {
  source.kind = state.kind = kind;
  if (changes && getDraft().isEdited) state.replaced = { ...getDraft() };
  if (changes) Object.assign(getDraft(), { isEdited: false }, changes);
  byId("replaced").hidden = !state.replaced;
  source.text = getDraft().source;
  byId("prompt").value = getDraft().prompt;
  byId("kinds").querySelector(`[value="${kind}"]`).checked = true;
  byId("gbnf-card").hidden = kind === "grammar";
  onGrammarChange();
}

// By the option that offers each.
const loaders = new Map([[byId("replaced"), async () => openDraft(state.replaced.kind, state.replaced)]]);

function addExamples(group, examples) {
  const options = examples.map(({ name, load }) => {
    const option = new Option(name);
    loaders.set(option, load);
    return option;
  });
  byId("examples").append(Object.assign(createElement("optgroup", "", ...options), { label: group }));
}

async function addShippedGrammars() {
  const load = (name) => async () => openDraft("grammar", { source: (await callApi(`grammars/${name}`)).grammar });
  addExamples("Shipped grammars", (await callApi("grammars")).data.map(({ id }) => ({ name: id, load: load(id) })));
}

const showSourceError = (error) => showStatus(byId("source-status"), "bad", error.message);

for (const [kind, group] of Object.entries(KIND_NAMES)) {
  const examples = EXAMPLES.filter((example) => example.kind === kind);
  addExamples(group, examples.map((example) => ({ name: example.name, load: async () => openDraft(kind, example) })));
}
addShippedGrammars().catch(showSourceError);

byId("examples").addEventListener("change", ({ target }) => loaders.get(target.selectedOptions[0])?.().catch(showSourceError));
byId("kinds").addEventListener("change", ({ target }) => openDraft(target.value));
byId("edit-gbnf").addEventListener("click", () => {
  openDraft("grammar", { source: gbnf, prompt: getDraft().prompt });
  byId("source").focus();
});
byId("sample").addEventListener("click", () => generateSamples());
byId("prompt").addEventListener("input", ({ target }) => {
  getDraft().prompt = target.value;
  saveState();
});

startGeneration(() => ({ kind: state.kind, source: getDraft().source }));
openDraft(state.kind);
