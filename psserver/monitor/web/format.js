// Elements and figures. Strings only ever become text nodes, so users' names are never read as markup.

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const whole = (value) => Math.round(value).toLocaleString("en-US");
export const percent = (value, digits = 0) => `${(100 * value).toFixed(digits)}%`;
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

/** The status has null for a value that was not finite. */
export function figure(value, digits = 4) {
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

export const rate = (value) => (value >= 100 ? whole(value) : figure(value, 3));

export function compact(value) {
  if (Math.abs(value) < 1e4 || Math.abs(value) >= 1e12) return figure(value, 6);
  return value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 5 });
}

export function bytes(value) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(value / 0.9995 || 1) / 3)));
  return `${figure(value / 1000 ** power, 3)} ${units[power]}`;
}

export function span(seconds) {
  const all = Math.round(seconds);
  const [days, hours, minutes] = [all / 86400, (all / 3600) % 24, (all / 60) % 60].map(Math.floor);
  if (days) return `${whole(days)} d ${hours} h`;
  if (hours) return `${hours} h ${minutes} min`;
  return minutes ? `${minutes} min ${all % 60} s` : `${all} s`;
}

export const brief = (seconds) =>
  seconds >= 1 ? `${seconds.toFixed(1)} s` : `${(1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0)} ms`;
