"""The `updater` block as the `optimizer` section."""

from typing import Any

from pscluster.worker.compat.singa.report import ImportReport
from pscluster.worker.proto.text import Block

_RULES = {
    "kSGD": "sgd",
    "kNesterov": "sgd",
    "kAdaGrad": "adagrad",
    "kRMSProp": "rmsprop",
    "kAdaDelta": "adadelta",
    "kAdam": "adam",
    "kAdamMax": "adamax",
}
_CLIPPING = ("sgd", "adagrad", "rmsprop")


def optimizer_section(updater: Block, report: ImportReport, *, stretch: int, summed: float) -> dict[str, Any]:
    """Returns the `optimizer` section.

    One of SINGA's steps is `stretch` of ours, and the gradient that it clips is `summed` times ours.
    """
    rule = _RULES.get(updater.type)
    if rule is None:
        report.refuse_own(updater, "an updater", _RULES)
    section = {"style": "singa", "type": rule, "weight_decay": updater.weight_decay}
    section |= _options(updater, report) | _rate(updater.learning_rate, report, stretch)
    if rule in _CLIPPING and updater.clip_high > updater.clip_low:
        section["clip_value"] = [updater.clip_low / summed, updater.clip_high / summed]
    for key, field in (
        ("momentum",) * 2,
        ("weight_decay",) * 2,
        ("eps", "delta"),
        ("clip_value", "clip_low"),
    ):
        report.mark(("optimizer", key), updater.place(field))
    report.mark(("optimizer",), updater.place())
    return section


def _options(updater: Block, report: ImportReport) -> dict[str, Any]:
    match updater.type:
        case "kSGD" | "kNesterov":
            return {"momentum": updater.momentum, "nesterov": updater.type == "kNesterov"}
        case "kRMSProp":
            return {"alpha": report.required(updater.rmsprop_conf, "rho"), "eps": updater.delta}
        case "kAdaDelta":
            return {"rho": updater.adadelta_conf.rho, "eps": updater.delta}
        case "kAdam" | "kAdamMax":
            betas = updater.adam_conf if updater.type == "kAdam" else updater.adammax_conf
            return {"betas": [betas.beta1, betas.beta2], "eps": updater.delta}
    return {}  # AdaGrad does not pick up `delta`.


def _rate(rate: Block, report: ImportReport, stretch: int) -> dict[str, Any]:
    report.mark(("optimizer", "lr"), rate.place("base_lr"))
    report.mark(("optimizer", "schedule"), rate.place())
    if rate.type == "kFixedStep":
        rate.ignore("base_lr")
        return _table(rate.fixedstep_conf, report, stretch)

    def period(conf: Block) -> int:
        return report.count(conf, "change_freq") * stretch

    schedule: dict[str, Any] = {}
    match rate.type:
        case "kStep":
            schedule = {"type": "step", "gamma": rate.step_conf.gamma, "step_size": period(rate.step_conf)}
        case "kLinear":
            final = report.required(rate.linear_conf, "final_lr")
            schedule = {"type": "ramp", "final_lr": final, "decay_steps": period(rate.linear_conf)}
        case "kExponential":
            schedule = {"type": "exponential", "gamma": 0.5 ** (1 / period(rate.exponential_conf))}
        case "kInverse":
            schedule = {
                "type": "inv",
                "gamma": rate.inverse_conf.gamma / stretch,
                "power": rate.inverse_conf.pow,
            }
        case "kInverseT" if rate.inverset_conf.final_lr > 0:
            schedule = {"type": "inv", "gamma": 1 / (rate.inverset_conf.final_lr * stretch), "power": 1}
        case "kInverseT":
            report.refuse(rate.inverset_conf.place("final_lr"), "kInverseT needs a `final_lr` above 0")
        case "kUserChange":
            kinds = ("kFixed", "kStep", "kFixedStep", "kLinear", "kExponential", "kInverse", "kInverseT")
            report.refuse_own(rate, "a `learning_rate`", kinds)
    return {"lr": rate.base_lr, "schedule": schedule}


def _table(conf: Block, report: ImportReport, stretch: int) -> dict[str, Any]:
    steps, rates = conf.step, conf.step_lr
    if not steps or len(steps) != len(rates):
        report.refuse(conf.place(), "`fixedstep_conf` needs one `step_lr` for each `step`, and at least one")
        return {}
    later = {"type": "table", "milestones": [step * stretch for step in steps[1:]], "rates": rates[1:]}
    return {"lr": rates[0], "schedule": later if rates[1:] else {}}
