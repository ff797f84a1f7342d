// Which charts the page has: of one run, or of several that lie over each other.

import { Chart } from "./chart.js";
import { figure, find, percent } from "./format.js";

const charts = new Map(); // By key, so that a chart keeps its pointer while its curve grows.

/** Returns a run's curves by the names that its `metrics` have. A point is as `Chart` takes it. */
export function curvesOf({ train, test }) {
  const range = (point) =>
    "step_loss_max" in point ? [point.step_loss_min ?? null, point.step_loss_max] : [];
  const curves = new Map([["train_loss", train.map((point) => [point.step, point.loss, ...range(point)])]]);
  for (const { step, time, ...values } of test) {
    for (const [name, value] of Object.entries(values))
      (curves.get(name) ?? curves.set(name, []).get(name)).push([step, value]);
  }
  return curves.set(
    "samples_per_second",
    train.map((point) => [point.step, point.samples_per_second ?? null]),
  );
}

/** A name is shown as a percentage only if every run that has it says so. */
const isShare = (name, runs) =>
  runs.every(({ curves, status }) => !curves.has(name) || status.percentages.includes(name)) &&
  runs.some(({ status }) => status.percentages.includes(name));

/** Returns a metric's newest value in the form that its chart has. */
export const metricWords = (name, value, runs) =>
  value !== null && isShare(name, runs) ? percent(value, 2) : figure(value);

/** Returns the charts of one run as [key, title, series]. Its two losses share one. */
function ownCharts({ curves }, isLive) {
  const line = (key, name, tone) => ({
    name,
    tone,
    smooth: key === "train_loss",
    points: curves.get(key) ?? [],
  });
  const own = ["train_loss", "test_loss", "test_accuracy", "samples_per_second"];
  return [
    [
      "train_loss",
      "Loss",
      [line("train_loss", "train", "first"), line("test_loss", "test", "second")],
      isLive,
    ],
    ["test_accuracy", "Accuracy", [line("test_accuracy", "test", "second")]],
    ["samples_per_second", "Throughput", [line("samples_per_second", "samples/s", "third")], isLive],
    ...[...curves.keys()]
      .filter((key) => !own.includes(key))
      .map((key) => [key, key, [line(key, "", "second")]]),
  ];
}

function sharedCharts(runs) {
  const keys = new Set(runs.flatMap(({ curves }) => [...curves.keys()]));
  const lines = (key) =>
    runs.map(({ label, tone, curves }) => ({
      name: label,
      tone,
      smooth: key === "train_loss",
      points: curves.get(key) ?? [],
    }));
  return [...keys].map((key) => [key, key, lines(key)]);
}

/** A chart without points is left out, unless a running job is about to fill it. */
export function showCharts(runs, isLive) {
  const isOverlay = runs.length > 1;
  const views = isOverlay
    ? []
    : runs[0].history.events.filter((event) => event.kind === "view" && event.step);
  const last = Math.max(
    1,
    ...runs.flatMap(({ history }) => [history.train, history.test].map((all) => all.at(-1)?.step ?? 0)),
  );
  const cards = [];
  for (const [key, title, lines, isAwaited] of isOverlay ? sharedCharts(runs) : ownCharts(runs[0], isLive)) {
    const series = lines.filter(({ points }) => points.length);
    if (!series.length && !isAwaited) continue;
    const chart = charts.get(key) ?? charts.set(key, new Chart(title)).get(key);
    chart.card.dataset.name = key;
    cards.push(chart.card);
    const options = { fromZero: key === "samples_per_second", isShare: isShare(key, runs) };
    chart.show({ series, last, changes: views.map((event) => event.step), isOverlay, ...options });
  }
  const shown = [...find("#charts").children];
  if (cards.length !== shown.length || cards.some((card, at) => card !== shown[at]))
    find("#charts").replaceChildren(...cards);
  find("#charts").hidden = !cards.length;
}
