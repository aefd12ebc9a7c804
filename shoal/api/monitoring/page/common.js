// Helpers for the dashboard and the prompt box. Whatever comes from the server enters the page as text, never as markup.

export const byId = (id) => document.getElementById(id);

// A route's URL, relative to the page so that a proxy may add a prefix. It omits any password, which fetch refuses.
export const urlFor = (path) => new URL(path, location.origin + location.pathname);

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text; // rewriting it would clear a selection
}

export function setAlert(element, text) {
  setText(element, text ?? "");
  element.hidden = !text;
}

export const count = (number) => Math.round(number).toLocaleString("en-US");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

// A duration as [number, unit].
export function duration(ms) {
  if (ms === null) return ["–", ""];
  if (ms >= 999.5) return [(ms / 1000).toFixed(ms < 99_950 ? 1 : 0), "s"];
  return [ms.toFixed(ms < 9.95 ? 1 : 0), "ms"];
}

export const formatDuration = (ms) => duration(ms).join(" ").trim();

// A moment in the reader's time zone, with its date unless that is today.
export function formatTime(date) {
  const time = date.toLocaleTimeString("en-US", { hourCycle: "h23" });
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-US", { month: "short", day: "numeric" })} ${time}`;
}

// The server's messages begin in lower case and have no full stop, so each is shown after a lead-in.
export const sentence = (leadIn, message) => `${leadIn}: ${message}${/[.?!]$/.test(message) ? "" : "."}`;

// The event that the dashboard sends to the document when the server is live again.
export const RECOVERED = "recovered";
