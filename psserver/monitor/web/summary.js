// The head of the page: a run's state, its figures, and how it ended.

import { metricWords } from "./curves.js";
import { date, element, find, hasEnded, rate, say, span, toneOf, whole } from "./format.js";

function showTiles(run) {
  const { metrics, state, step, steps, seconds, seconds_left: left, samples_per_second: speed } = run.status;
  const isOver = hasEnded(run.status) || state === "no result";
  const isOfLoop = run.status.may_go_on;
  const tiles = [
    ["Step", whole(step), steps ? `of ${whole(steps)}${isOfLoop ? " or more" : ""}` : ""],
    ...(isOver ? [] : [["Time left", span(left), isOfLoop ? "in this loop" : ""]]),
    [isOver ? "Took" : "Running for", span(seconds)],
    ["Throughput", rate(speed), "samples/s"],
    ...Object.entries(metrics).map(([name, value]) => [
      name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " "),
      metricWords(name, value, [run]),
    ]),
  ];
  find("#tiles").replaceChildren(
    ...tiles.map(([name, value, unit = ""]) =>
      element("div", "", element("dt", "", name), element("dd", "", value, " ", element("small", "", unit))),
    ),
  );
  find("#progress").value = steps > 0 ? step / steps : Number(state === "finished");
}

function outcome({ status }) {
  if (status.state === "no result") return status.reason;
  if (!hasEnded(status)) return "";
  const words = status.state === "interrupted" ? "The job was interrupted" : `The job ${status.state}`;
  return `${words}${status.reason ? `: ${status.reason}` : ""}`.replace(/[.!?]?$/, (stop) => stop || ".");
}

/** A live page names the report, and a report says when it was made. */
function aboutReport({ status, report, made }) {
  if (!made)
    return (
      hasEnded(status) &&
      report &&
      `This page is kept in ${report}. If the job is resumed, this tab follows it.`
    );
  const isGoing = !hasEnded(status) && status.state !== "no result";
  const caveat = isGoing ? ", while the job ran. It does not follow the job" : "";
  return `This report was made on ${date(made)}${caveat}.`;
}

export function showSummary(run) {
  const { status } = run;
  const { state, step, steps } = status;
  const facts = [
    status.view && `view ${status.view}`,
    status.replicas > 1 && `${status.replicas} copies of each chunk`,
    status.checkpoint_step ? `checkpoint at step ${whole(status.checkpoint_step)}` : "no checkpoint",
    status.refused && `${whole(status.refused)} refused`,
    status.coordinator?.host && `coordinator on ${status.coordinator.host}`,
  ];
  showTiles(run);
  say("#name", status.name);
  say("#state", state, `badge ${toneOf(state)}`);
  say("#about", facts.filter(Boolean).join(" · "));
  say("#outcome", outcome(run), state === "finished" ? "" : toneOf(state));
  say("#traceback pre", status.traceback);
  find("#traceback").hidden = !status.traceback;
  say("#limit", status.limit);
  say("#sync", status.sync);
  say("#report", aboutReport(run));
  const isKnown = state === "running" && steps && !status.may_go_on;
  const progress = isKnown ? `${Math.floor((100 * step) / steps)}%` : state;
  document.title = `${progress} · ${status.name}`;
}
