// A line chart over steps, drawn in SVG at the size it has on the screen.

import { compact, element, whole } from "./format.js";

const MARGIN = { left: 48, right: 22, top: 8, bottom: 22 };
const FEW_POINTS = 40;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Round values from at or below `low` to at or above `high`. */
function ticks(low, high, wanted, finest = 0) {
  const rough = Math.max((high - low) / wanted, finest);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

/** A loss that has fallen tenfold gets a logarithmic axis; on a linear one its tail would lie flat. */
function verticalAxis(values, { fromZero, mayBeLog, ceiling = Infinity }) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (mayBeLog && low > 0 && high / low > 20) {
    const marks = ticks(Math.log10(low), Math.log10(high), 5, 1).map((power) => 10 ** power);
    return { marks, warp: Math.log10 };
  }
  if (fromZero) low = 0;
  if (high - low <= 1e-6 * Math.abs(high)) {
    const room = Math.abs(high) / 10 || 1;
    [low, high] = [low && low - room, Math.min(ceiling, high + room)];
  }
  return { marks: ticks(low, high, 5), warp: (value) => value };
}

/** A centred moving mean, which narrows towards the start so that the first steep fall keeps its shape. */
function smoothed(points) {
  const reach = Math.floor(points.length / 60);
  return points.map(([step, value], index) => {
    if (value === null) return [step, null];
    const near = points.slice(index - Math.min(reach, index), index + Math.min(reach, index) + 1);
    const known = near.map((point) => point[1]).filter((other) => other !== null);
    return [step, known.reduce((sum, other) => sum + other) / known.length];
  });
}

/** A null breaks the line. Each piece starts with a stroke of no length, so that a lone point shows. */
function outline(points, x, y) {
  const pieces = points.map(([step, value], index) => {
    if (value === null) return "";
    const place = `${x(step).toFixed(1)} ${y(value).toFixed(1)}`;
    return index && points[index - 1][1] !== null ? `L${place}` : `M${place}h0`;
  });
  return pieces.join("");
}

export class Chart {
  #svg;
  #heading = element("h2");
  #series = [];
  #changes = [];
  #pointer = null;

  /** `options` has `title`, `format` for a value, and optionally `tick`, `fromZero`, `mayBeLog`, `ceiling`. */
  constructor(card, options) {
    this.card = card;
    this.options = options;
    this.#svg = shape("svg", { role: "img", "aria-label": `${options.title} by step` });
    card.append(this.#heading, this.#svg);
    const point = (place) => {
      this.#pointer = place;
      this.#draw();
    };
    this.#svg.addEventListener("pointermove", (e) => point(e.clientX - this.#svg.getBoundingClientRect().left));
    this.#svg.addEventListener("pointerleave", () => point(null));
    new ResizeObserver(() => this.#draw()).observe(card);
  }

  /** A series is {name, tone, smooth, points: [[step, value or null]]}; `changes` are steps to mark. */
  show(series, changes) {
    this.#series = series.filter(({ points }) => points.length);
    this.#changes = changes;
    this.#draw();
  }

  #draw() {
    const { width, height } = this.#svg.getBoundingClientRect();
    const all = this.#series.flatMap(({ points }) => points);
    const values = all.map((point) => point[1]).filter((value) => value !== null);
    this.#heading.replaceChildren(this.options.title);
    if (!values.length || width < 2 * MARGIN.left) {
      const words = all.length ? "no finite value" : "nothing yet";
      return this.#svg.replaceChildren(shape("text", { x: "50%", y: "50%", "text-anchor": "middle" }, words));
    }
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    const last = Math.max(1, ...all.map((point) => point[0]));
    const { marks, warp } = verticalAxis(values, this.options);
    const [low, high] = [warp(marks[0]), warp(marks.at(-1))];
    const x = (step) => left + ((right - left) * step) / last;
    const y = (value) => bottom - ((bottom - top) * (warp(value) - low)) / (high - low);
    const upright = (step, kind) => shape("line", { class: kind, x1: x(step), x2: x(step), y1: top, y2: bottom });

    const parts = marks.flatMap((mark) => [
      shape("line", { x1: left, x2: right, y1: y(mark), y2: y(mark) }),
      shape("text", { x: left - 6, y: y(mark) + 4, "text-anchor": "end" }, (this.options.tick ?? compact)(mark)),
    ]);
    for (const step of ticks(0, last, Math.max(2, (right - left) / 55), 1).filter((mark) => mark <= last)) {
      parts.push(shape("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, step ? compact(step) : "step 0"));
    }
    parts.push(...this.#changes.filter((step) => step <= last).map((step) => upright(step, "change")));
    for (const { points, tone, smooth } of this.#series) {
      if (smooth) parts.push(shape("path", { class: `raw ${tone}`, d: outline(points, x, y) }));
      parts.push(shape("path", { class: tone, d: outline(smooth ? smoothed(points) : points, x, y) }));
      for (const [step, value] of points.length <= FEW_POINTS ? points : []) {
        if (value !== null) parts.push(shape("circle", { class: tone, cx: x(step), cy: y(value), r: 2.5 }));
      }
    }
    const aimed = this.#pointer === null ? null : Math.min(1, Math.max(0, (this.#pointer - left) / (right - left))) * last;
    if (aimed !== null) parts.push(upright(aimed, "cursor"));
    this.#svg.replaceChildren(...parts);
    this.#legend(aimed);
  }

  /** With the pointer on the chart, each series' nearest point stands beside its name. */
  #legend(aimed) {
    for (const { name, tone, points } of this.#series) {
      let text = name;
      if (aimed !== null) {
        const [step, value] = points.reduce((a, b) => (Math.abs(b[0] - aimed) < Math.abs(a[0] - aimed) ? b : a));
        text = `${value === null ? "not finite" : this.options.format(value)} at ${whole(step)}`;
      }
      this.#heading.append(element("small", `dot ${tone}`, text));
    }
    if (aimed === null && this.#changes.length) this.#heading.append(element("small", "dash", "view change"));
  }
}
