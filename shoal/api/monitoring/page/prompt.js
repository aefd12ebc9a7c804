// The prompt box, which is an ordinary client of the OpenAI API.

import { RECOVERED, byId, count, formatDuration, formatTime, plural, sentence } from "./common.js";
import { setAlert, setText, urlFor } from "./common.js";

const CUT_OFF = "The connection was lost before the answer ended.";

const form = document.querySelector("form");
let running = null; // the AbortController of the running request
let pendingText = null; // text that waits for the next frame

// An error whose message is written for the reader. A browser's own errors are not.
class Failure extends Error {}

function send(signal) {
  const [text, chat] = [byId("prompt").value, byId("chat").checked];
  const body = {
    ...(chat ? { messages: [{ role: "user", content: text }] } : { prompt: text }),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return fetch(urlFor(chat ? "v1/chat/completions" : "v1/completions"), { ...options, signal }).catch(() => {
    throw new Failure("The server could not be reached.");
  });
}

async function* chunks(response) {
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    const leadIn = response.status < 500 ? "The server refused the request" : "The server could not answer";
    throw new Failure(sentence(leadIn, body?.error?.message ?? `HTTP ${response.status}`));
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice(5).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Failure(sentence("The answer broke off", chunk.error.message));
      yield chunk;
    }
  }
  throw new Failure(CUT_OFF);
}

// Buffers a chunk's text until the next frame: a fast model's chunks come faster than the page can be laid out.
function show({ text, delta }) {
  if (!pendingText) requestAnimationFrame(flush);
  pendingText ??= { reasoning: "", answer: "" };
  pendingText.reasoning += delta?.reasoning ?? "";
  pendingText.answer += text ?? delta?.content ?? "";
}

function flush() {
  if (!pendingText) return;
  const output = byId("output");
  const following = output.scrollHeight - output.scrollTop - output.clientHeight < 8;
  output.hidden = false;
  for (const [id, text] of Object.entries(pendingText)) if (text) byId(id).append(text);
  pendingText = null;
  if (following) output.scrollTop = output.scrollHeight;
}

async function generate(signal) {
  const sent = performance.now();
  let first, last, usage, reason;
  for await (const chunk of chunks(await send(signal))) {
    setText(byId("request-id"), chunk.id);
    usage = chunk.usage ?? usage;
    for (const choice of chunk.choices) {
      last = performance.now();
      first ??= last;
      reason = choice.finish_reason ?? reason;
      show(choice);
    }
  }
  const tokens = usage.completion_tokens;
  const rate = tokens > 1 && last > first ? ` at ${count((1000 * (tokens - 1)) / (last - first))}/s` : "";
  const cached = `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)} cached`;
  return [plural(tokens, "token") + rate, `first after ${formatDuration(first - sent)}`, cached, reason].join(" · ");
}

// Each button keeps its place, so that a second click never lands on the other one. A button that was hidden or
// disabled would lose the focus, so it is only marked as disabled.
function setRunning(controller) {
  running = controller;
  byId("send").setAttribute("aria-disabled", Boolean(controller));
  byId("stop").setAttribute("aria-disabled", !controller);
}

const clearFailure = () => setAlert(byId("failure"), null);

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  for (const id of ["reasoning", "answer", "request-id"]) byId(id).replaceChildren();
  byId("output").hidden = true;
  clearFailure();
  setText(byId("outcome"), "Answering…");
  setRunning(new AbortController());
  try {
    setText(byId("outcome"), await generate(running.signal));
  } catch (error) {
    setText(byId("outcome"), running.signal.aborted ? "Stopped" : `Failed at ${formatTime(new Date())}`);
    if (!running.signal.aborted) setAlert(byId("failure"), error instanceof Failure ? error.message : CUT_OFF);
  } finally {
    flush();
    setRunning(null);
  }
});

// A short answer may end between the two clicks of a double click.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
byId("stop").addEventListener("click", () => running?.abort());

form.addEventListener("input", clearFailure);
document.addEventListener(RECOVERED, clearFailure);

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
