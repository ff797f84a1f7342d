// Follows the coordinator's stream, and shows each status as it comes.

import { Chart } from "./chart.js";
import { brief, bytes, count, element, figure, percent, rate, span, whole } from "./format.js";

const RETRY_MS = 500;
const SILENCE_MS = 5000;
const ENDED = ["finished", "failed", "interrupted"];
const ROUTINE = ["test", "checkpoint"];
// Of job states, member states and kinds of event.
const TONES = {
  good: ["running", "finished", "computing", "waiting", "evaluating", "saving", "finishing", "serving", "joined", "restarted"],
  warn: ["starting", "recovering", "stopping", "interrupted", "restoring", "leaving", "warning", "skipped", "coordinator"],
  bad: ["failed", "lost", "left", "error", "refused", "abandoned"],
};

const find = (selector) => document.querySelector(selector);
const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "";
const share = (value) => (value === null ? "not finite" : percent(value, 2));
const history = { train: [], test: [], events: [] };
const logged = new Map(); // A chart for each other name that a script logs.
const charts = {
  loss: new Chart(find("#loss"), { title: "Loss", format: figure, mayBeLog: true }),
  accuracy: new Chart(find("#accuracy"), {
    title: "Accuracy",
    format: share,
    tick: (value) => `${figure(100 * value)}%`,
    ceiling: 1,
  }),
  throughput: new Chart(find("#throughput"), { title: "Throughput", format: rate, fromZero: true }),
};

/** Leaves equal text alone, so that it can be selected and is announced only once. */
function say(selector, text, className = "") {
  const target = find(selector);
  if (target.textContent !== text) target.textContent = text;
  target.className = className;
}

function showSummary(status) {
  const { metrics, state, step, steps } = status;
  const ended = ENDED.includes(state);
  const tiles = [
    ["Step", whole(step), steps === null ? "" : `of ${whole(steps)}`],
    ...(ended ? [] : [["Time left", status.seconds_left === null ? "–" : span(status.seconds_left)]]),
    [ended ? "Took" : "Running for", span(status.seconds)],
    ["Throughput", rate(status.samples_per_second), "samples/s"],
    ...Object.entries(metrics).map(([name, value]) => [
      name[0].toUpperCase() + name.slice(1).replaceAll("_", " "),
      name.endsWith("accuracy") ? share(value) : figure(value),
    ]),
  ];
  find("#tiles").replaceChildren(
    ...tiles.map(([name, value, unit = ""]) =>
      element("div", "", element("dt", "", name), element("dd", "", value, " ", element("small", "", unit))),
    ),
  );
  find("#progress").value = steps ? step / steps : Number(state === "finished");
  const facts = [
    `view ${status.view}`,
    status.replicas > 1 && `${status.replicas} copies of each chunk`,
    status.checkpoint_step ? `checkpoint at step ${whole(status.checkpoint_step)}` : "no checkpoint yet",
    status.refused && `${whole(status.refused)} refused`,
    `coordinator on ${status.coordinator.host}`,
  ];
  say("#name", status.name);
  say("#state", state, `badge ${tone(state)}`);
  say("#about", facts.filter(Boolean).join(" · "));
  const outcome = state === "interrupted" ? "The job was interrupted" : `The job ${state}`;
  const sentences = [ended && `${outcome}${status.reason ? `: ${status.reason}` : ""}.`, status.limit];
  say("#limit", sentences.filter(Boolean).join(" "), state === "failed" ? "bad" : "");
  say("#sync", status.sync ?? "");
  const progress = state === "running" && steps ? `${Math.floor((100 * step) / steps)}%` : state;
  document.title = `${progress} · ${status.name}`;
}

function showCharts() {
  const curve = (points, field) => points.filter((p) => field in p).map((p) => [p.step, p[field]]);
  const changes = history.events.filter((e) => e.kind === "view" && e.step).map((e) => e.step);
  const accuracy = curve(history.test, "test_accuracy");
  const losses = [
    { name: "train", tone: "first", smooth: true, points: curve(history.train, "loss") },
    { name: "test", tone: "second", points: curve(history.test, "test_loss") },
  ];
  charts.accuracy.card.hidden = !accuracy.length;
  charts.loss.show(losses, changes);
  charts.accuracy.show([{ name: "test", tone: "second", points: accuracy }], changes);
  for (const name of new Set(history.test.flatMap(Object.keys))) {
    if (["step", "time", "test_loss", "test_accuracy"].includes(name)) continue;
    if (!logged.has(name)) {
      const card = find("#charts").appendChild(element("section", "card chart"));
      logged.set(name, new Chart(card, { title: name, format: figure }));
    }
    logged.get(name).show([{ name, tone: "second", points: curve(history.test, name) }], changes);
  }
  const speeds = curve(history.train, "samples_per_second");
  charts.throughput.show([{ name: "samples/s", tone: "third", points: speeds }], changes);
}

/** `parts` are [tone, part of the whole]. */
function meter(parts, words) {
  const bar = element("div", "bar");
  for (const [name, part] of parts) bar.appendChild(element("i", name)).style.width = percent(part, 1);
  return Object.assign(element("div", "meter", bar, element("span", "", words)), { title: words });
}

function split({ compute_seconds: compute, wait_seconds: wait }) {
  if (!(compute + wait)) return meter([], "–");
  const part = compute / (compute + wait);
  return meter([["first", part], ["rest", 1 - part]], `${brief(compute)} + ${brief(wait)}`);
}

// A column is [heading, classes, what a member's cell holds].
const memberColumns = (role) => [
  [role, "name", (member) => member.id],
  ["Host", "name optional", (member) => member.host],
  ["State", "state", (member) => element("span", `dot ${tone(member.state)}`, member.state)],
];
const WORKER_COLUMNS = [
  ...memberColumns("Worker"),
  ["Device", "name optional", (worker) => worker.device],
  ["Step", "number", (worker) => whole(worker.step)],
  ["Share", "number", (worker) => whole(worker.share)],
  ["Samples/s", "number optional", (worker) => rate(worker.samples_per_second)],
  [element("span", "", element("span", "dot first", "Compute"), element("span", "dot rest", "Wait")), "wide", split],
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

function showMembers(selector, members, columns) {
  const gone = members.filter((member) => tone(member.state) === "bad").length;
  const hosts = count(new Set(members.map((member) => member.host)).size, "host");
  say(`${selector} small`, `${whole(members.length)} on ${hosts}${gone ? `, ${gone} gone` : ""}`);
  showRows(selector, members, columns);
}

function showRows(selector, members, columns) {
  const cell = (member, [, classes, content]) => {
    const made = element("td", classes, content(member));
    if (made.classList.contains("name")) made.title = made.textContent;
    return made;
  };
  find(selector).hidden = !members.length;
  find(`${selector} table`).replaceChildren(
    element("thead", "", element("tr", "", ...columns.map(([title, classes]) => element("th", classes, title)))),
    element("tbody", "", ...members.map((member) => element("tr", "", ...columns.map((c) => cell(member, c))))),
  );
}

function showEvents() {
  const shown = history.events.filter((event) => find("#routine").checked || !ROUTINE.includes(event.kind));
  const rows = shown.reverse().map((event) => {
    const when = new Date(1000 * event.time);
    const time = Object.assign(element("time", "", when.toLocaleTimeString("en-GB")), { title: when.toString() });
    const mark = event.kind === "waiting" ? "warn" : tone(event.state ?? event.kind);
    return element("li", "", time, element("span", `dot ${mark}`, event.text));
  });
  find("#events ol").replaceChildren(...rows);
}

function show({ status, history: changes }) {
  const eventsChanged = changes.events.add.length || changes.events.keep !== history.events.length;
  for (const [name, { keep, add }] of Object.entries(changes)) history[name] = [...history[name].slice(0, keep), ...add];
  find("main").hidden = false;
  showSilence(false);
  showSummary(status);
  showCharts();
  showMembers("#workers", status.workers, WORKER_COLUMNS);
  showMembers("#servers", status.servers, SERVER_COLUMNS);
  showRows("#tables", status.tables ?? [], TABLE_COLUMNS);
  if (eventsChanged) showEvents();
}

function showSilence(silent) {
  if (silent && find("#silence").hidden) {
    const since = new Date().toLocaleTimeString("en-GB");
    say("#silence", `The coordinator has not answered since ${since}. This is the last status; the page keeps trying.`);
    say("#state", "no answer", "badge warn");
    document.title = `no answer · ${find("#name").textContent}`;
  }
  find("#silence").hidden = !silent;
  document.body.classList.toggle("stale", silent);
}

/** EventSource's own retries would stop at a proxy's error page, and would not notice a frozen coordinator. */
function connect() {
  const source = new EventSource("stream?history");
  let timer = setTimeout(retry, SILENCE_MS);
  function retry() {
    clearTimeout(timer);
    source.close();
    showSilence(true);
    setTimeout(connect, RETRY_MS);
  }
  source.onerror = retry;
  source.onmessage = (message) => {
    const update = JSON.parse(message.data);
    clearTimeout(timer);
    if (ENDED.includes(update.status.state)) source.close();
    else timer = setTimeout(retry, SILENCE_MS);
    show(update);
  };
}

find("#routine").addEventListener("change", showEvents);
connect();
