// Calls to the server. With an API key, the browser has asked for it and sends it by itself.

// Relative to the page, so that a proxy may serve it under any path.
export const resolveUrl = (path) => new URL(`v1/${path}`, location.origin + location.pathname).href;

async function sendRequest(path, body, signal) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body };
  const response = await fetch(resolveUrl(path), { ...post, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => null);
  throw new Error(errorBody?.error?.message ?? `The server returned status ${response.status}.`);
}

export async function callApi(path, fields, signal) {
  return (await sendRequest(path, fields && JSON.stringify(fields), signal)).json();
}

export async function needsKey() {
  return (await fetch(resolveUrl("models"), { credentials: "omit" })).status === 401;
}

export async function* streamChat(body, signal) {
  const response = await sendRequest("chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let bufferedLine = "";
  for (let result = await reader.read(); !result.done; result = await reader.read()) {
    const lines = (bufferedLine + result.value).split("\n");
    bufferedLine = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The stream ended unexpectedly.");
}
