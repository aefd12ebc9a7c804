// The dashboard: polls the server's state once a second, and shows it.

import { byId, count, duration, formatDuration, plural, setAlert, setText, urlFor } from "./common.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 10_000;
const RATE_SECONDS = 5;
const [WIDTH, HEIGHT, MARGIN] = [240, 48, 3];

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const percent = (fraction) => (100 * fraction).toFixed(0);

function fill(root, texts) {
  for (const [name, text] of Object.entries(texts)) setText(root.querySelector(`[data-text="${name}"]`), text);
}

// Gives `parent` one child for each item. Existing children are reused, so that their bars animate.
function renderList(parent, template, items, show) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append(template.content.firstElementChild.cloneNode(true));
  items.forEach((item, index) => show(parent.children[index], item));
}

// Draws `history`, one value a second, in a tile. The line skips seconds whose value is null.
function drawSparkline(tile, history, top = Math.max(...history) || 1) {
  const x = (index) => ((index * WIDTH) / (history.length - 1)).toFixed(1);
  const y = (value) => (HEIGHT - MARGIN - ((HEIGHT - 2 * MARGIN) * value) / top).toFixed(1);
  const points = history.flatMap((value, index) => (value === null ? [] : [[x(index), y(value)]]));
  const line = points.length ? `M${points[0]} L${points.join(" ")}` : "";
  tile.querySelector(".line").setAttribute("d", line);
  tile.querySelector(".area").setAttribute("d", line && `${line} V${HEIGHT} H${points[0][0]} Z`);
}

function showLatency(tile, { p50, p99, history }, idle) {
  const [value, unit] = duration(p50);
  fill(tile, { value, unit, note: p50 === null ? idle : `median; p99 ${formatDuration(p99)}` });
  drawSparkline(tile, history);
}

function showRecent(recent) {
  const idle = `none in the last ${recent.window_seconds} s`;
  const smooth = (values) => values.map((_, end) => mean(values.slice(Math.max(0, end + 1 - RATE_SECONDS), end + 1)));
  const rates = smooth(recent.generated_tokens);
  const note = `and ${count(smooth(recent.prompt_tokens).at(-1))} prompt tokens/s`;
  fill(byId("throughput"), { value: count(rates.at(-1)), unit: "tokens/s", note });
  drawSparkline(byId("throughput"), rates);

  const hits = recent.hit_rate;
  const known = { value: percent(hits.mean), unit: "%", note: `of prompt tokens, last ${recent.window_seconds} s` };
  fill(byId("hit-rate"), hits.mean === null ? { value: "–", unit: "", note: idle } : known);
  drawSparkline(byId("hit-rate"), hits.history, 1);

  showLatency(byId("first-token"), recent.first_token_ms, idle);
  showLatency(byId("inter-token"), recent.inter_token_ms, idle);

  byId("no-requests").hidden = recent.finished.length > 0;
  byId("request-table").hidden = !recent.finished.length;
  renderList(document.querySelector("tbody"), byId("request"), recent.finished, showRequest);
}

function showRequest(row, request) {
  row.dataset.reason = request.reason;
  row.cells[0].title = request.id;
  fill(row, {
    id: request.id,
    prompt: count(request.prompt_tokens),
    cached: count(request.cached_tokens),
    output: count(request.generated_tokens),
    first: formatDuration(request.first_token_ms),
    total: formatDuration(request.total_ms),
    reason: request.reason,
  });
}

function showWorker(card, worker) {
  const { cache } = worker;
  const restarts = worker.epoch && plural(worker.epoch, "restart");
  const kernels = worker.kernels && `${worker.kernels} kernels${worker.exact ? ", exact" : ""}`;
  const [predicted, actual] = [worker.predicted_cached_tokens, worker.actual_cached_tokens].map(count);
  card.dataset.state = card.querySelector(".badge").dataset.state = worker.state;
  fill(card, {
    name: `Worker ${worker.rank}`,
    state: worker.state,
    details: [worker.node, kernels, restarts].filter(Boolean).join(" · "),
    running: count(worker.running),
    waiting: count(worker.waiting),
    served: count(worker.requests_served),
    hits: cache.reused_blocks + cache.missed_blocks ? `${percent(cache.cache_hit_rate)}%` : "–",
    lag: formatDuration(worker.event_lag_ms || null),
    routing: `The router expected ${predicted} cached tokens here; ${actual} were found.`,
  });
  const bars = {
    device: [cache.used_num_blocks, cache.max_num_blocks, "blocks in use"],
    host: [cache.host_used_num_blocks, cache.host_max_num_blocks, "blocks stored"],
    cached: [cache.cached_num_blocks, cache.max_num_blocks + cache.host_max_num_blocks, "in any tier"],
  };
  for (const [name, [used, capacity, what]] of Object.entries(bars)) {
    card.querySelector(`.${name} i`).style.width = `${capacity ? (100 * used) / capacity : 0}%`;
    fill(card, { [name]: capacity ? `${count(used)} / ${count(capacity)} ${what}` : "none" });
  }
  setAlert(card.querySelector(".alert"), worker.last_failure && `Last failure: ${worker.last_failure}`);
}

function showStatus(status) {
  const ready = status.workers.filter((worker) => worker.state === "ready").length;
  const facts = [
    `${ready} of ${plural(status.workers.length, "worker")} ready`,
    `${status.routing} routing`,
    `up to ${count(status.max_model_len)} tokens`,
    status.controller.epoch && plural(status.controller.epoch, "controller restart"),
    status.failovers && plural(status.failovers, "failover"),
  ];
  document.title = `Shoal · ${status.model}`;
  fill(byId("about"), { model: status.model, facts: facts.filter(Boolean).join(" · ") });
  renderList(byId("workers"), byId("worker"), status.workers, showWorker);
}

function showConnection(state, problem) {
  setText(byId("link"), state);
  byId("link").dataset.state = document.body.dataset.link = state;
  setAlert(byId("problem"), problem);
}

async function refresh() {
  let state;
  try {
    const response = await fetch(urlFor("live/state"), { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    state = await response.json();
  } catch (error) {
    return showConnection("offline", `The server does not answer (${error.message}). These are its last figures.`);
  }
  showRecent(state.recent);
  showStatus(state.status);
  showConnection("live");
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, PERIOD_MS);
  }
}

poll();
