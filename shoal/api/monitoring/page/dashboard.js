// The dashboard: polls the server's state once a second, and shows it.

import { RECOVERED, byId, count, duration, formatDuration, formatTime, plural, sentence } from "./common.js";
import { setAlert, setText, urlFor } from "./common.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 5000;
const RATE_SECONDS = 5;
const [WIDTH, HEIGHT] = [240, 48];

let lastAnswerTime = null;

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const percent = (fraction) => (100 * fraction).toFixed(0);
const fromUnix = (seconds) => formatTime(new Date(1000 * seconds));
const joinFacts = (facts) => facts.filter(Boolean).join(" · ");

function fill(root, texts) {
  for (const [name, text] of Object.entries(texts)) setText(root.querySelector(`[data-text="${name}"]`), text);
}

// Gives `parent` one child for each item. Existing children are reused, so that their bars animate.
function renderList(parent, template, items, show) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append(template.content.firstElementChild.cloneNode(true));
  items.forEach((item, index) => show(parent.children[index], item));
}

// The top of a graph's scale: the least of 1, 2, 5, 10, 20 and so on that no value exceeds.
function scaleTop(history) {
  const highest = Math.max(1, ...history);
  const power = 10 ** Math.floor(Math.log10(highest));
  return [1, 2, 5, 10].map((factor) => factor * power).find((top) => top >= highest);
}

// Draws `history`, one value a second, on a scale from 0 to `top`. The line skips seconds whose value is null.
function drawGraph(tile, history, formatTop, top = scaleTop(history)) {
  fill(tile, { top: formatTop(top), start: `${count(history.length / 60)} min ago` });
  const x = (index) => ((index * WIDTH) / (history.length - 1)).toFixed(1);
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const points = history.flatMap((value, index) => (value === null ? [] : [[x(index), y(value)]]));
  const line = points.length ? `M${points[0]} L${points.join(" ")}` : "";
  tile.querySelector(".line").setAttribute("d", line);
  tile.querySelector(".area").setAttribute("d", line && `${line} V${HEIGHT} H${points[0][0]} Z`);
}

function showLatency(tile, { p50, p99, history }, idle) {
  const [value, unit] = duration(p50);
  fill(tile, { value, unit, note: p50 === null ? idle : `median; p99 ${formatDuration(p99)}` });
  drawGraph(tile, history, (ms) => (ms < 1000 ? `${ms} ms` : `${count(ms / 1000)} s`));
}

function showRecent(recent) {
  const idle = `none in the last ${recent.window_seconds} s`;
  const smooth = (values) => values.map((_, end) => mean(values.slice(Math.max(0, end + 1 - RATE_SECONDS), end + 1)));
  const rates = smooth(recent.generated_tokens);
  const note = `and ${count(smooth(recent.prompt_tokens).at(-1))} prompt tokens/s`;
  fill(byId("throughput"), { value: count(rates.at(-1)), unit: "tokens/s", note });
  drawGraph(byId("throughput"), rates, (top) => `${count(top)}/s`);

  const hits = recent.hit_rate;
  const known = { value: percent(hits.mean), unit: "%", note: `of prompt tokens, last ${recent.window_seconds} s` };
  fill(byId("hit-rate"), hits.mean === null ? { value: "–", unit: "", note: idle } : known);
  drawGraph(byId("hit-rate"), hits.history, (top) => `${percent(top)}%`, 1);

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
    time: fromUnix(request.time),
  });
}

const hasLoaded = (worker) => worker.state === "ready" || worker.state === "draining";

// A stale worker may be frozen, though it stays ready for `worker_timeout`. A draining one is stale as it leaves.
const shownState = (worker) => (worker.state === "ready" && worker.stale ? "not answering" : worker.state);

// The last failure of a worker or of the controller. Once it is over, it is a note and no longer an alert.
function showFailure(element, subject, { last_failure: failure, last_failure_time: time }, isOver) {
  element.className = isOver ? "note" : "alert";
  setAlert(element, failure && sentence(`${subject} at ${fromUnix(time)}`, failure.replace(/^epoch \d+: /, "")));
}

function showWorker(card, worker) {
  const { cache } = worker;
  const state = shownState(worker);
  const restarts = worker.restarts && plural(worker.restarts, "restart");
  const weights = worker.weight_version && worker.weight_version !== "default" && `weights ${worker.weight_version}`;
  const kernels = worker.kernels && `${worker.kernels} kernels${worker.exact ? ", exact" : ""}`;
  const [predicted, actual] = [worker.predicted_cached_tokens, worker.actual_cached_tokens].map(count);
  card.dataset.state = card.querySelector(".badge").dataset.state = state;
  fill(card, {
    name: `Worker ${worker.rank}`,
    state,
    details: joinFacts([worker.node, kernels, weights, restarts]),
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
  showFailure(card.querySelector('[data-text="failure"]'), "Last failed", worker, hasLoaded(worker));
}

function describeRoll({ state, done, total }) {
  const what = state === "rolling" ? "A rolling upgrade is under way" : "An upgrade is being rolled back";
  return `${what}: ${count(done)} of ${plural(total, "worker")} done.`;
}

function showStatus(status) {
  const { controller, front_ends: frontEnds } = status;
  const ready = status.workers.filter((worker) => shownState(worker) === "ready").length;
  const facts = [
    `${ready} of ${plural(status.workers.length, "worker")} ready`,
    plural(status.open_requests, "open request"),
    `${status.routing} routing`,
    `up to ${count(status.max_model_len)} tokens`,
    controller.epoch && plural(controller.epoch, "controller restart"),
    status.failovers && plural(status.failovers, "failover"),
  ];
  document.title = `Shoal · ${status.model}`;
  fill(byId("about"), { model: status.model, facts: joinFacts(facts) });
  setAlert(byId("roll"), status.roll && describeRoll(status.roll));
  renderList(byId("workers"), byId("worker"), status.workers, showWorker);
  const processes = frontEnds.map(({ pid, node }) => `pid ${pid} on ${node}`);
  setText(byId("front-ends"), `${plural(frontEnds.length, "front end")}: ${processes.join(", ")}`);
  showFailure(byId("controller-failure"), "The controller last failed", controller, !controller.stale);
}

// The server's [badge, problem]. In an outage no worker counts the open requests, so the problem does.
function assess({ status, why_not_ready: reason }) {
  const open = status.open_requests;
  const requests = (what) => (open ? ` ${plural(open, "request")} ${open === 1 ? "is" : "are"} ${what}.` : "");
  const hasWorker = status.workers.some((worker) => hasLoaded(worker) && !worker.stale);
  const isHeld = !hasWorker || status.paused || status.sleeping.length > 0;
  if (reason) return ["not ready", sentence("Not ready", reason) + requests(isHeld ? "waiting" : "still open")];
  if (status.paused) return ["paused", `The engine is paused.${requests("waiting")}`];
  if (!hasWorker) return ["stalled", `No worker answers.${requests("waiting")}`];
  if (status.controller.stale) return ["stalled", "The controller does not answer, so new requests wait."];
  return ["live", null];
}

function showServer(badge, problem) {
  if (badge === "live" && document.body.dataset.link !== "live") document.dispatchEvent(new Event(RECOVERED));
  setText(byId("link"), badge);
  byId("link").dataset.state = document.body.dataset.link = badge;
  setAlert(byId("problem"), problem);
}

// `response` is undefined if none came, and `error` unless it has Shoal's own, as while the supervisor restarts.
function showOffline(response, error) {
  let problem = "The server does not answer.";
  if (response?.status === 401) problem = "The server needs its API key: reload the page.";
  else if (error?.message) problem = sentence("The server has no status", error.message);
  else if (response?.ok === false) problem = `The server answers with an error (HTTP ${response.status}).`;
  showServer("offline", lastAnswerTime ? `${problem} These figures are from ${formatTime(lastAnswerTime)}.` : problem);
}

async function refresh() {
  const response = await fetch(urlFor("live/state"), { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {});
  const state = await response?.json().catch(() => null);
  if (!state || !response.ok) return showOffline(response, state?.error);
  lastAnswerTime = new Date();
  showRecent(state.recent);
  showStatus(state.status);
  showServer(...assess(state));
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, PERIOD_MS);
  }
}

poll();
