// Elements and figures. Strings only ever become text nodes, so users' names are never read as markup.

// Of job states, member states and kinds of event.
const TONES = {
  good: [
    "running",
    "finished",
    "computing",
    "waiting",
    "evaluating",
    "saving",
    "finishing",
    "serving",
    "loading",
    "between steps",
    "joined",
    "restarted",
  ],
  warn: [
    "starting",
    "recovering",
    "stopping",
    "interrupted",
    "no result",
    "restoring",
    "leaving",
    "warning",
    "skipped",
    "coordinator",
  ],
  bad: ["failed", "lost", "left", "error", "failure", "refused", "abandoned"],
};

export const hasEnded = (status) => ["finished", "failed", "interrupted"].includes(status.state);
export const toneOf = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "";
export const find = (selector) => document.querySelector(selector);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Hides an element without text. Equal text is left alone, so it can be selected and is announced once. */
export function say(selector, text, className) {
  const target = find(selector);
  if (target.textContent !== (text || "")) target.textContent = text || "";
  if (className !== undefined) target.className = className;
  target.hidden = !text;
}

/** A stored run may lack a field that a running job has. */
const orDash =
  (format) =>
  (value, ...more) =>
    Number.isFinite(value) ? format(value, ...more) : "–";

export const whole = orDash((value) => Math.round(value).toLocaleString("en-US"));
export const percent = orDash((value, digits = 0) => `${(100 * value).toFixed(digits)}%`);
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

/** The status has null for a value that was not finite. */
export function figure(value, digits = 4) {
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  if (size >= 10 ** digits) return whole(value);
  return (value + 0).toLocaleString("en-US", { maximumSignificantDigits: digits });
}

export const rate = orDash((value) => (value >= 100 ? whole(value) : figure(value, 3)));

export const bytes = orDash((value) => {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(Math.abs(value) / 0.9995 || 1) / 3)));
  return `${figure(value / 1000 ** power, 3)} ${units[power]}`;
});

export const span = orDash((seconds) => {
  const all = Math.round(seconds);
  const [days, hours, minutes] = [all / 86400, (all / 3600) % 24, (all / 60) % 60].map(Math.floor);
  if (days) return `${whole(days)} d ${hours} h`;
  if (hours) return `${hours} h ${minutes} min`;
  return minutes ? `${minutes} min ${all % 60} s` : `${all} s`;
});

export const brief = orDash((seconds) =>
  seconds >= 1 ? `${seconds.toFixed(1)} s` : `${(1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0)} ms`,
);

/** Unix seconds as 2026-01-31 23:59:59, in the reader's time zone. Sweden's form is ISO's. */
export const date = orDash((seconds) => new Date(1000 * seconds).toLocaleString("sv-SE"));
