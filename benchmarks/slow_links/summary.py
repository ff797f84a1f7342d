"""Joins each loss curve with the timed run of the same name and link, as a table and as a plot."""

from itertools import pairwise

from benchmarks.slow_links.task import GOAL, STEPS
from benchmarks.slow_links.work import STEP_SECONDS

HEADLINE_LINK = "100mbit"


def seconds_at(step, timed):
    """Beyond a timed run's end, steps go on at the pace of its second half."""
    if step <= timed["steps"]:
        return timed["seconds"] * step / timed["steps"]
    return timed["seconds"] + (step - timed["steps"]) * timed["late_step"]


def goal_step(curve):
    """Returns the step at which the line between two tests first reaches the goal, or None."""
    for (before, above), (after, below) in pairwise(curve):
        if below <= GOAL < above:
            return before + (after - before) * (above - GOAL) / (above - below)
    return None


def cases(runs):
    """Yields each case's link and name, its runs for loss in the order of their seeds, and its timed run."""
    for link, name in sorted({(run["link"], run["name"]) for run in runs}):
        own = [run for run in runs if (run["link"], run["name"]) == (link, name)]
        losses = sorted((run for run in own if run["kind"] == "loss"), key=lambda run: run["seed"])
        yield link, name, losses, next((run for run in own if run["kind"] == "time"), None)


def table(runs):
    yield f"| Link | System | Computing | {STEPS:,} steps | Loss {GOAL:.2f} after | Final loss, by seed |"
    yield "|---" * 6 + "|"
    for link, name, losses, timed in cases(runs):
        computing = whole = reached = ""
        if timed:
            computing, whole = f"{timed['computing']:.1%}", f"{seconds_at(STEPS, timed):,.0f} s"
        if losses:
            step = goal_step(losses[0]["curve"])
            reached = f"{step:,.0f} steps" if step else "Never"
            if step and timed:
                reached += f", {seconds_at(step, timed):,.0f} s"
        finals = ", ".join(f"{run['loss']:.3f}" for run in losses)
        yield f"| {link} | {name} | {computing} | {whole} | {reached} | {finals} |"


def plot(runs, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for link, name, losses, timed in cases(runs):
        if link == HEADLINE_LINK and losses and timed and not timed.get("died"):
            steps, values = zip(*losses[0]["curve"], strict=True)
            step = goal_step(losses[0]["curve"])
            label = f"{name}: {seconds_at(step, timed):,.0f} s" if step else f"{name}: never"
            style = {"linewidth": 2.5} if name.startswith("pscluster") else {"linestyle": "--"}
            axes.plot([seconds_at(own, timed) for own in steps], values, label=label, **style)
    axes.axhline(GOAL, color="grey", linewidth=0.6)
    axes.set(xscale="log", xlim=(50, None), ylim=(0.78, 1.3), ylabel="Held-out loss (nats a byte)")
    axes.set_xlabel(f"Seconds of training, with {STEP_SECONDS * 1e3:.0f} ms of compute in a step")
    axes.set_title("A GPT of 10.8M values on 4 hosts at 100 Mbit/s")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "25" else "")
    figure.legend(title=f"Time to {GOAL:.2f}", loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
