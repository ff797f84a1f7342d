// A line chart over steps, drawn in SVG at the size it has on the screen.

import { stepMarks, verticalAxis } from "./axis.js";
import { element, figure, percent, whole } from "./format.js";

const MARGIN = { right: 18, top: 16, bottom: 22 };
const CROSS_HEIGHT = 6;
const FEW_POINTS = 40;
const REACH = 5; // Among the points so many pixels left and right of the pointer, its height chooses.

const ruler = document.createElement("canvas").getContext("2d");

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** A centred moving median, which a spike does not bend. It narrows so that the ends keep their shape. */
function smoothed(points) {
  return points.map(([step, value], index) => {
    if (value === null) return [step, null];
    const reach = Math.min(Math.floor(points.length / 60), index, points.length - 1 - index);
    const near = points.slice(index - reach, index + reach + 1).map((point) => point[1]);
    const known = near.filter((other) => other !== null).sort((a, b) => a - b);
    return [step, known[known.length >> 1]];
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

/** Gives a point that is a mean of several steps as three: their lowest value, their highest, and itself. */
const withExtremes = (points) =>
  points.flatMap(([step, mean, ...extremes]) => [...extremes, mean].map((v) => [step, v]));
const least = (items, measure) => items.reduce((a, b) => (measure(b) < measure(a) ? b : a));

export class Chart {
  #svg = shape("svg", { role: "img" });
  #cursor = shape("g", { class: "cursor" });
  #legend = element("span", "legend");
  #reading = element("div", "reading");
  #content = { series: [] };
  #frame = null; // How steps and values were last mapped to pixels.
  #pointer = null;

  constructor(title) {
    const plot = element("div", "plot", this.#svg, this.#reading);
    this.card = element(
      "section",
      "card chart",
      element("h2", "", element("span", "", title), this.#legend),
      plot,
    );
    this.#svg.setAttribute("aria-label", `${title} by step`);
    const point = (event) => {
      const { left, top } = this.#svg.getBoundingClientRect();
      this.#pointer = event && [event.clientX - left, event.clientY - top];
      this.#read();
    };
    this.#svg.onpointerdown = this.#svg.onpointermove = point;
    this.#svg.onpointerleave = (event) => event.pointerType === "touch" || point(null);
    new ResizeObserver(() => this.#draw()).observe(this.#svg);
  }

  /**
   * `content` has the `series`, the `last` step, the steps of view `changes`, `fromZero`, `isShare` and
   * `isOverlay`. A series is {name, tone, smooth, points}, and a point is [step, value or null, ...extremes].
   */
  show(content) {
    this.#content = content;
    this.#draw();
  }

  #draw() {
    const { series, last, changes, isOverlay } = this.#content;
    const { width, height } = this.#svg.getBoundingClientRect();
    const values = series.flatMap(({ points }) => points.flatMap((point) => point.slice(1)));
    const finite = values.filter((value) => value !== null);
    const axis = finite.length ? verticalAxis(finite, this.#content) : { marks: [] };
    const keys = series
      .filter(({ name }) => name && !isOverlay)
      .map(({ name, tone }) => [`dot ${tone}`, name]);
    if (axis.isLogarithmic) keys.push(["", "log scale"]);
    if (finite.length < values.length) keys.push(["cross", "not finite"]);
    if (values.length && changes.length) keys.push(["dash", "view change"]);
    this.#legend.replaceChildren(...keys.map(([kind, words]) => element("small", kind, words)));

    ruler.font = `11px ${getComputedStyle(document.body).fontFamily}`;
    const left = 9 + Math.max(20, ...axis.marks.map(([, words]) => ruler.measureText(words).width));
    const [right, top, bottom] = [width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    const middle = (words) => shape("text", { x: "50%", y: "50%", "text-anchor": "middle" }, words);
    this.#frame = null;
    if (!values.length || right <= left) {
      this.#svg.replaceChildren(middle("nothing yet"));
      return this.#read();
    }
    const level = (place) =>
      bottom - ((bottom - top) * (place - axis.marks[0][0])) / (axis.marks.at(-1)[0] - axis.marks[0][0]);
    const x = (step) => left + ((right - left) * step) / last;
    const y = (value) => (value === null ? CROSS_HEIGHT : level(axis.place(value)));
    const upright = (step, kind) =>
      shape("line", { class: kind, x1: x(step), x2: x(step), y1: top, y2: bottom });
    this.#frame = { x, y, upright, width, digits: axis.digits };

    const parts = axis.marks.flatMap(([place, words]) => [
      shape("line", { x1: left, x2: right, y1: level(place), y2: level(place) }),
      shape("text", { class: "value", x: left - 6, y: level(place) + 4, "text-anchor": "end" }, words),
    ]);
    for (const [step, words] of stepMarks(last, Math.max(2, (right - left) / 55))) {
      parts.push(shape("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, words));
    }
    if (!finite.length) parts.push(middle("no finite value"));
    parts.push(...changes.filter((step) => step <= last).map((step) => upright(step, "change")));
    this.#svg.replaceChildren(...parts, ...series.flatMap((one) => this.#lines(one)), this.#cursor);
    this.#read();
  }

  #lines({ points, tone, smooth }) {
    const { x, y } = this.#frame;
    const parts = smooth
      ? [shape("path", { class: `raw ${tone}`, d: outline(withExtremes(points), x, y) })]
      : [];
    parts.push(
      shape("path", { class: `line ${tone}`, d: outline(smooth ? smoothed(points) : points, x, y) }),
    );
    for (const [step, value] of points.length <= FEW_POINTS ? points : []) {
      if (value !== null) parts.push(shape("circle", { class: tone, cx: x(step), cy: y(value), r: 2.5 }));
    }
    const gaps = new Set(points.filter((point) => point[1] === null).map(([step]) => Math.round(x(step))));
    const crosses = [...gaps].map((at) => `M${at - 3} ${CROSS_HEIGHT - 3}l6 6m0 -6l-6 6`).join("");
    if (crosses)
      parts.push(shape("path", { class: `cross ${this.#content.isOverlay ? tone : "bad"}`, d: crosses }));
    return parts;
  }

  /** Shows each series' point that is nearest to the pointer, in a box on the other side of the chart. */
  #read() {
    this.#reading.hidden = !(this.#pointer && this.#frame);
    if (this.#reading.hidden) return this.#cursor.replaceChildren();
    const { x, y, upright, width, digits } = this.#frame;
    const [across, down] = this.#pointer;
    const words = (value) =>
      this.#content.isShare && value !== null ? percent(value, digits - 2) : figure(value, digits);
    const aside = ([step]) => Math.abs(x(step) - across);
    const away = (point) =>
      Math.hypot(aside(point), Math.min(...point.slice(1).map((value) => Math.abs(y(value) - down))));
    const found = this.#content.series.map((one) => {
      const near = one.points.filter((point) => aside(point) <= REACH);
      return [one, near.length ? least(near, away) : least(one.points, aside)];
    });
    const rows = found.map(([{ name, tone }, [step, value, ...extremes]]) => {
      const range = extremes.length ? ` (${extremes.map(words).join(" to ")})` : "";
      return element(
        "div",
        `dot ${tone}`,
        element("bdi", "", name),
        " ",
        element("b", "", words(value)),
        `${range} at ${whole(step)}`,
      );
    });
    this.#reading.replaceChildren(...rows);
    this.#reading.classList.toggle("left", across > width / 2);
    const rings = found.map(([{ tone }, [step, value]]) =>
      shape("circle", { class: tone, cx: x(step), cy: y(value), r: 4 }),
    );
    this.#cursor.replaceChildren(
      upright(
        least(
          found.map(([, point]) => point),
          aside,
        )[0],
        "",
      ),
      ...rings,
    );
  }
}
