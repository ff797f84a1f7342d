// The lists of the page: members, embedding tables, events, and the runs of a comparison.

import { metricWords } from "./curves.js";
import {
  brief,
  bytes,
  count,
  date,
  element,
  find,
  percent,
  rate,
  say,
  span,
  toneOf,
  whole,
} from "./format.js";

const ROUTINE = ["test", "checkpoint"];
const LABELLED_PART = 0.12; // A smaller part of a bar has no room for its figure.
// The parts of a worker's clock, each as [field, tone, words].
const CLOCK = [
  ["loading", "fourth", "loading data"],
  ["computing", "first", "computing"],
  ["exchanging", "second", "exchanging"],
  ["waiting", "rest", "waiting for others"],
  ["script", "third", "between steps"],
];

/** `parts` are [tone, part of the whole]. Pointing at the bar shows the `details`. */
function meter(parts, words, details = words) {
  const bar = Object.assign(element("div", "bar"), { role: "img", ariaLabel: details });
  for (const [tone, part] of parts) {
    const label = parts.length > 1 && part >= LABELLED_PART ? percent(part) : "";
    bar.appendChild(element("i", tone, label)).style.width = percent(part, 1);
  }
  return Object.assign(element("div", "meter", bar, element("span", "", words)), { title: details });
}

/** The words beside the bar name its largest part. */
function clockMeter({ clock }) {
  if (!clock) return meter([], "–");
  const parts = CLOCK.map(([field, tone, words]) => [
    tone,
    clock[field],
    `${words} ${percent(clock[field])}`,
  ]);
  const largest = parts.reduce((a, b) => (b[1] > a[1] ? b : a));
  return meter(parts, largest[2], parts.map((part) => part[2]).join(", "));
}

const stateDot = (state) => element("span", `dot ${toneOf(state)}`, state);

// A column is [heading, classes, what a row's cell holds].
const memberColumns = (role) => [
  [role, "name", (member) => member.id],
  ["Host", "name optional", (member) => member.host],
  ["State", "state", (member) => stateDot(member.state)],
];
const WORKER_COLUMNS = [
  ...memberColumns("Worker"),
  ["Device", "name optional", (worker) => worker.device],
  ["Step", "number", (worker) => whole(worker.step)],
  ["Share", "number optional", (worker) => whole(worker.share)],
  ["Samples/s", "number optional", (worker) => rate(worker.samples_per_second)],
  ["One step", "number optional", (worker) => brief(worker.step_seconds || null)],
  ["Its time", "wide", clockMeter],
];
const SERVER_COLUMNS = [
  ...memberColumns("Server"),
  ["Holds", "number", (server) => bytes(server.bytes_held)],
  ["Received", "number optional", (server) => bytes(server.bytes_received)],
  ["Sent", "number optional", (server) => bytes(server.bytes_sent)],
  ["Traffic", "number optional", (server) => `${bytes(server.bytes_per_second)}/s`],
  ["Load", "wide", (server) => meter([["first", server.load]], `busy ${percent(server.load)}`)],
];
const TABLE_COLUMNS = [
  ["Table", "name", (table) => table.name],
  ["Optimiser", "name optional", (table) => table.optimizer],
  ["Values in a row", "number optional", (table) => whole(table.dim)],
  ["Rows", "number", (table) => whole(table.rows)],
  ["Holds", "number", (table) => bytes(table.bytes)],
];

function showRows(selector, rows, columns) {
  const cell = (row, [, classes, content]) => {
    const made = element("td", classes, content(row) ?? "–");
    if (made.classList.contains("name")) made.title = made.textContent;
    return made;
  };
  find(selector).hidden = !rows.length;
  find(`${selector} table`).replaceChildren(
    element(
      "thead",
      "",
      element("tr", "", ...columns.map(([title, classes]) => element("th", classes, title))),
    ),
    element(
      "tbody",
      "",
      ...rows.map((row) => element("tr", "", ...columns.map((column) => cell(row, column)))),
    ),
  );
}

function showRole(selector, members, columns) {
  const gone = members.filter((member) => toneOf(member.state) === "bad").length;
  const hosts = count(new Set(members.map((member) => member.host)).size, "host");
  say(`${selector} h2 > small`, `${whole(members.length)} on ${hosts}${gone ? `, ${gone} gone` : ""}`);
  showRows(selector, members, columns);
}

export function showMembers({ workers, servers, tables }) {
  const parts = workers.some((worker) => worker.clock) ? CLOCK : [];
  find("#workers .legend").replaceChildren(
    ...parts.map(([, tone, words]) => element("small", `dot ${tone}`, words)),
  );
  showRole("#workers", workers, WORKER_COLUMNS);
  showRole("#servers", servers, SERVER_COLUMNS);
  showRows("#tables", tables ?? [], TABLE_COLUMNS);
}

export function showEvents({ history, events_left_out: leftOut }) {
  const shown = history.events.filter((event) => find("#routine").checked || !ROUTINE.includes(event.kind));
  const rows = shown.reverse().map((event) => {
    const mark = event.kind === "waiting" ? "warn" : toneOf(event.state ?? event.kind);
    return element(
      "li",
      "",
      element("time", "", date(event.time)),
      element("span", `dot ${mark}`, event.text),
    );
  });
  const zone = `${Intl.DateTimeFormat().resolvedOptions().timeZone} time`;
  say("#events small", leftOut ? `${zone}; events.jsonl has ${whole(leftOut)} earlier ones` : zone);
  find("#events ol").replaceChildren(...rows);
}

/** The table is the legend of the charts too. `choose` is called with the run whose details are wanted. */
export function showRuns(runs, choose) {
  const name = (run) => {
    const button = Object.assign(element("input"), { type: "radio", name: "run", checked: run === runs[0] });
    button.onchange = () => choose(run);
    return element("label", "", button, element("span", `stroke ${run.tone}`, run.label));
  };
  const metric = (key) => (run) =>
    Object.hasOwn(run.status.metrics, key) ? metricWords(key, run.status.metrics[key], runs) : "–";
  const keys = new Set(runs.flatMap((run) => Object.keys(run.status.metrics)));
  showRows("#runs", runs, [
    ["Run", "", name],
    ["State", "state", (run) => stateDot(run.status.state)],
    ["Step", "number", (run) => whole(run.status.step)],
    ["Took", "number", (run) => span(run.status.seconds)],
    ...[...keys].map((key) => [key, "number", metric(key)]),
  ]);
}
