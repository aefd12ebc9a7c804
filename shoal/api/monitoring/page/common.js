// What the board and the prompt box share. Whatever comes from the server enters the page as text.

export const byId = (id) => document.getElementById(id);

// Relative, so that a proxy may add a prefix. It leaves out a password in the page's address, which fetch refuses.
export const address = (path) => new URL(path, location.origin + location.pathname);

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text; // or a selection would not outlive a refresh
}

export function setAlert(element, text) {
  setText(element, text ?? "");
  element.hidden = !text;
}

export const count = (number) => Math.round(number).toLocaleString("en-US");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

// A figure and its unit.
export function duration(ms) {
  if (ms === null) return ["–", ""];
  if (ms >= 999.5) return [(ms / 1000).toFixed(ms < 99_950 ? 1 : 0), "s"];
  return [ms.toFixed(ms < 9.95 ? 1 : 0), "ms"];
}

export const spell = (ms) => duration(ms).join(" ").trim();
