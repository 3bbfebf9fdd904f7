// The server's own OpenAI routes. Addresses are relative, so the page also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

async function call(route, key, options = {}) {
  const headers = { "content-type": "application/json" };
  // A header holds bytes, and the server compares a key's UTF-8.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(route, { headers, ...options });
  if (response.ok) return response;
  const { message, code } = (await response.json().catch(() => null))?.error ?? {};
  throw new Refusal(message ?? `the server answered with status ${response.status}`, response.status, code);
}

export async function modelName(key) {
  return (await (await call("v1/models", key)).json()).data[0].id;
}

// Yields an answer's events.
export async function* chat(request, key, signal) {
  const live = { stream: true, stream_options: { continuous_usage_stats: true }, return_meta_info: true };
  const body = JSON.stringify({ ...request, ...live });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: ")) continue; // a keep-alive, or the end of an event
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
  throw new Refusal("the connection ended before the answer did");
}
