// page_client.js: requests to the server. The page is an ordinary client of v1/chat/completions.

// Paths are relative, so a proxy may serve the page under any prefix.
async function request(path, options) {
  const key = $("key").value.trim();
  const headers = new Headers({"Content-Type": "application/json"});
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const response = await fetch(path, {headers, ...options}).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (response.ok) return response;

  if (response.status === 401) {
    $("key").parentElement.hidden = false;
    $("key").focus();
  }
  const body = await response.json().catch(() => null);  // a proxy's errors are not JSON
  throw new Error(body?.error?.message ?? `the server answered with the status ${response.status}`);
}

// The JSON of each server-sent event. A read may end anywhere, so its last, unfinished line waits.
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = "";;) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error("the connection was lost before the reply ended");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line.startsWith("data: [DONE]")) return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function messagesOf({system, turns}) {
  const messages = system.trim() ? [{role: "system", content: system}] : [];
  for (const {question, thought, answer, total} of turns) {
    messages.push({role: "user", content: question});
    if (total) messages.push({role: "assistant", content: answer, reasoning_content: thought});
  }
  return messages;
}

// A setting that is left empty is not sent, and so the server's own holds.
function requestBody(chat) {
  const body = {
    messages: messagesOf(chat),
    reasoning: {enabled: $("thinking").checked},
    stream: true,
    stream_options: {include_usage: true, continuous_usage_stats: true},  // counts with every token
  };
  if ($("colours").checked) Object.assign(body, {logprobs: true, top_logprobs: 5});
  for (const {name, type, value, disabled} of $("settings").elements) {
    if (name && value && !disabled) body[name] = type === "number" ? Number(value) : value;
  }
  return JSON.stringify(body);
}

// The chunks of the reply to a chat's last question.
async function* replyTo(chat, signal) {
  yield* chunksOf(await request("v1/chat/completions", {method: "POST", body: requestBody(chat), signal}));
}

async function modelName() {
  const {data: [model]} = await (await request("v1/models")).json();
  return model.id;
}
