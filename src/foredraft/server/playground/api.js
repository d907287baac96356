// Talking to the server. Every failure becomes a Problem, whose message says what happened and what to do.

export class Problem extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const BROKEN_OFF = "The connection closed before the reply ended. Check that the server is still running, then try again.";

export async function listModels(key) {
  return (await (await call("v1/models", key)).json()).data;
}

// The first choice of each event in a streamed reply.
export async function* streamChoices(request, key, signal) {
  const path = request.messages ? "v1/chat/completions" : "v1/completions";
  const response = await call(path, key, { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Problem(BROKEN_OFF);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw refusal(event.error);
      if (event.choices.length) yield event.choices[0];
    }
  }
}

async function call(path, key, options = {}) {
  const wrongKey = new Problem("The server refused that API key. Enter the one that it was started with.", "key");
  if (/[^!-~]/.test(key)) throw wrongKey; // no key holds such a character, and no header can
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Problem(`Cannot reach the server at ${location.host}. Start it with foredraft serve, then try again.`);
  });
  if (response.ok) return response;
  if (response.status === 401) throw key ? wrongKey : new Problem("Enter this server's API key.", "key");
  const body = await response.json().catch(() => null);
  if (body?.error?.message) throw refusal(body.error);
  throw new Problem(`Got status ${response.status}, perhaps from a proxy. Check that the server is running, then try again.`);
}

function refusal({ message, code }) {
  return new Problem(`The server says: ${message}`, code);
}
