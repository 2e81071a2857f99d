// A chat request as JSON, as a curl command and as a Python program.
// A schema goes in as its own text: parsing it here would reorder keys such as "1" and round large numbers.

import { resolveUrl } from "./api.js";

const KEY_VARIABLE = "GRAMSERVE_API_KEY";
const json = JSON.stringify;
const indentText = (text, indent) => text.trim().replaceAll("\n", `\n${indent}`);

function formatConstraintField({ kind, source }) {
  if (kind !== "schema") {
    if (!source) throw new Error("The grammar is empty.");
    return `"${kind}": ${json(source)}`;
  }
  try {
    JSON.parse(source);
  } catch {
    throw new Error("The schema is not valid JSON.");
  }
  return `"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": ${indentText(source, "  ")}}}`;
}

// `request` has `model`, `prompt`, `kind`, `source`, `settings` and `needsKey`.
export function formatJson(request, extra = {}) {
  const fields = { messages: [{ role: "user", content: request.prompt }], ...request.settings, ...extra };
  const lines = Object.entries(fields).map(([name, value]) => `"${name}": ${json(value)}`);
  return `{\n  ${[...lines, formatConstraintField(request)].join(",\n  ")}\n}`;
}

const quoteShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function formatCurl(request) {
  const words = [
    `curl ${quoteShell(resolveUrl("chat/completions"))}`,
    "-H 'Content-Type: application/json'",
    ...(request.needsKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    `-d ${quoteShell(formatJson(request))}`,
  ];
  return `${words.join(" \\\n  ")}\n`;
}

// JSON's strings are Python's too, but a raw one is easier to read and to edit.
function quotePython(text) {
  const canBeRaw = /["\\\n]/.test(text) && !/'''|['\\]$|[^\n\P{C}]/u.test(text);
  return canBeRaw ? `r'''${text}'''` : json(text);
}

export function formatPython(request) {
  formatConstraintField(request); // rejects what `formatJson` would
  const { finish_in_time: finishInTime, ...standard } = request.settings;
  const isSchema = request.kind === "schema";
  const imports = [isSchema && "import json\n", request.needsKey && "import os\n"].filter(Boolean).join("");
  const source = quotePython(request.source);
  const extra = [!isSchema && `"${request.kind}": ${request.kind}`, finishInTime && '"finish_in_time": True'].filter(Boolean);
  const options = [
    `model=${json(request.model)}`,
    `messages=[{"role": "user", "content": ${json(request.prompt)}}]`,
    ...Object.entries(standard).map(([name, value]) => `${name}=${value}`),
    isSchema && 'response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}',
    extra.length && `extra_body={${extra.join(", ")}}`,
  ].filter(Boolean);
  return `${imports}${imports && "\n"}from openai import OpenAI

${request.kind} = ${isSchema ? `json.loads(${source})` : source}

client = OpenAI(base_url=${json(resolveUrl(""))}, api_key=${request.needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"'})
response = client.chat.completions.create(
    ${options.join(",\n    ")},
)
print(response.choices[0].message.content)
`;
}
