// Follows one run through the coordinator's stream, also across a coordinator's death or a resume.

import { date, find, hasEnded, say } from "./format.js";

const RETRY_MS = 500;
const RESUME_MS = 1000; // After the job's end, the page looks so often for its resume.
const SILENCE_MS = 5000;
const GIVE_UP_MS = 30000; // On a slow link, the first message with all the curves may take long.

function showNotice(text, isStale) {
  say("#notice", text);
  document.body.classList.toggle("stale", isStale);
  if (!isStale) return;
  say("#state", "no answer", "badge warn");
  document.title = `no answer · ${find("#name").textContent}`;
}

/**
 * Calls `show` with the run, and the names of the lists in its history that have changed.
 * EventSource's own retries would stop at a proxy's error page, and would not notice a frozen coordinator.
 */
export function follow(show) {
  let run = null;
  let silentSince = null;
  const isOver = () => Boolean(run) && hasEnded(run.status);
  // A standby that does not share the run's folder gives it another id, but leads the same job.
  const isSameRun = (update) =>
    !run || update.run.id === run.id || (!isOver() && update.status.job_id === run.status.job_id);

  function take({ status, run: about, history: changes }) {
    const history = { train: [], test: [], events: [], ...run?.history };
    const changed = Object.keys(changes).filter(
      (name) => changes[name].add.length || changes[name].keep !== history[name].length,
    );
    for (const name of changed)
      history[name] = [...history[name].slice(0, changes[name].keep), ...changes[name].add];
    [run, silentSince] = [{ ...about, status, history }, null];
    showNotice("", false);
    show(run, changed);
  }

  function onSilence() {
    silentSince ??= date(Date.now() / 1000);
    const text =
      `The coordinator has not answered since ${silentSince}. ` +
      "This is the last status; the page keeps trying.";
    showNotice(isOver() ? "" : text, !isOver());
  }

  function connect() {
    const source = new EventSource("stream?history");
    let timers = [];
    function awaitMessage() {
      timers.forEach(clearTimeout);
      timers = [setTimeout(onSilence, SILENCE_MS), setTimeout(reconnect, GIVE_UP_MS, 0)];
    }
    function reconnect(delay) {
      timers.forEach(clearTimeout);
      source.close();
      setTimeout(connect, delay);
    }
    awaitMessage();
    source.onerror = () => {
      onSilence();
      reconnect(isOver() ? RESUME_MS : RETRY_MS);
    };
    source.onmessage = (message) => {
      const update = JSON.parse(message.data);
      if (!isSameRun(update)) {
        showNotice(
          `Another job, ${update.status.name}, answers at this address now. Reload the page to see it.`,
          !isOver(),
        );
        return reconnect(SILENCE_MS);
      }
      if (hasEnded(update.status)) reconnect(RESUME_MS);
      else awaitMessage();
      take(update);
    };
  }
  connect();
}
