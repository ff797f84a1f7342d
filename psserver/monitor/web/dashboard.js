// Starts the page. A report shows the runs that are stored in it, and the live page follows the stream.

import { curvesOf, showCharts } from "./curves.js";
import { count, find, hasEnded } from "./format.js";
import { follow } from "./stream.js";
import { showSummary } from "./summary.js";
import { showEvents, showMembers, showRuns } from "./tables.js";

const COLOURS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"];
const REST = 9; // The charts rest so many times as long as their drawing took.
const STROKES = ["solid", "dashed", "dotted"];

function showDetails(run, withEvents) {
  find("main").hidden = false;
  showSummary(run);
  showMembers(run.status);
  find("#routine").onchange = () => showEvents(run);
  if (withEvents) showEvents(run);
}

function showReport(stored) {
  const runs = stored.map((run, index) => {
    const tone = `${COLOURS[index % COLOURS.length]} ${STROKES[Math.floor(index / COLOURS.length)]}`;
    return { ...run, tone, curves: curvesOf(run.history) };
  });
  const choose = (run) => {
    showDetails(run, true);
    if (runs.length > 1) document.title = count(runs.length, "run");
  };
  if (runs.length > 1) {
    find("#comparison").append(find("#charts"));
    find("#comparison").hidden = false;
    showRuns(runs, choose);
  }
  choose(runs[0]);
  showCharts(runs, false);
}

let isResting = false;
let undrawn = null;

/** Rests after drawing, so that many charts on a slow machine do not keep the page busy all the time. */
function drawLive(run) {
  undrawn = isResting ? run : null;
  find("#charts").ariaBusy = String(isResting);
  if (isResting) return;
  const began = performance.now();
  isResting = true;
  showCharts([run], !hasEnded(run.status));
  const wake = () => {
    isResting = false;
    if (undrawn) drawLive(undrawn);
  };
  setTimeout(wake, REST * (performance.now() - began));
}

function showLive(update, changed) {
  const run = { ...update, curves: curvesOf(update.history) };
  showDetails(run, changed.includes("events"));
  if (changed.length || hasEnded(run.status)) drawLive(run);
}

const storedRuns = JSON.parse(find("#stored").textContent);
if (storedRuns.length) showReport(storedRuns);
else follow(showLive);
