// Calls the server's own routes. The addresses are relative, so the page also works under a proxy's prefix.

const DATA_PREFIX = "data: ";

// With these, every chunk carries the token counts and the speed.
const STREAM_FIELDS = {
  stream: true,
  stream_options: { continuous_usage_stats: true },
  return_meta_info: true,
};

// An error that the server reported. Any other error means that it could not be reached.
export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

// Throws unless the server is ready.
export async function checkHealth() {
  const response = await callApi("health");
  await response.json();
}

// Returns a text's top-level Markdown blocks. A node is a string, or has a `tag` and `children`.
export async function fetchMarkdownTree(text, apiKey) {
  const response = await callApi("page/markdown", apiKey, { method: "POST", body: JSON.stringify({ text }) });
  const { blocks } = await response.json();
  return blocks;
}

export async function fetchModelName(apiKey) {
  const response = await callApi("v1/models", apiKey);
  const models = await response.json();
  return models.data[0].id;
}

// Yields the chunks of a chat completion.
export async function* streamChatCompletion(request, apiKey, signal) {
  const body = JSON.stringify({ ...request, ...STREAM_FIELDS });
  const response = await callApi("v1/chat/completions", apiKey, { method: "POST", body, signal });

  for await (const line of readLines(response)) {
    if (!line.startsWith(DATA_PREFIX)) continue; // a keep-alive, or the end of an event
    const data = line.slice(DATA_PREFIX.length);
    if (data === "[DONE]") return;

    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message);
    yield chunk;
  }
  throw new ApiError("the connection ended before the answer did");
}

async function callApi(route, apiKey, options = {}) {
  const headers = { "content-type": "application/json" };
  if (apiKey) {
    // A header holds bytes, and the server compares a key's UTF-8.
    const keyBytes = new TextEncoder().encode(apiKey);
    headers.authorization = `Bearer ${String.fromCharCode(...keyBytes)}`;
  }

  const response = await fetch(route, { headers, ...options });
  if (!response.ok) throw await readError(response);
  return response;
}

async function readError(response) {
  const body = await response.json().catch(() => null); // a proxy's error may not be JSON
  const message = body?.error?.message ?? `the server answered with status ${response.status}`;
  return new ApiError(message, response.status, body?.error?.code);
}

async function* readLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;

    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    yield* lines;
  }
}
