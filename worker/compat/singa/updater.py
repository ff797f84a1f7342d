"""The `updater` block as the `optimizer` section."""

from typing import Any

from pscluster.worker.compat.singa.checks import SingaDraft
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
_FIELDS = {"momentum": "momentum", "weight_decay": "weight_decay", "eps": "delta", "clip_value": "clip_low"}


def optimizer_section(updater: Block, draft: SingaDraft, *, stretch: int, summed: float) -> dict[str, Any]:
    """Returns the `optimizer` section.

    One of SINGA's steps is `stretch` of ours, and the gradient that it clips is `summed` times ours.
    """
    rule = _RULES.get(updater.type)
    if rule is None:
        draft.refuse_own(updater, "an updater", _RULES)
    section = {"style": "singa", "type": rule, "weight_decay": updater.weight_decay}
    section |= _options(updater, draft) | _rate(updater.learning_rate, draft, stretch)
    if rule in _CLIPPING and updater.clip_high > updater.clip_low:
        section["clip_value"] = [updater.clip_low / summed, updater.clip_high / summed]
    for key, field in _FIELDS.items():
        draft.mark(("optimizer", key), updater.place(field))
    draft.mark(("optimizer",), updater.place())
    return section


def _options(updater: Block, draft: SingaDraft) -> dict[str, Any]:
    match updater.type:
        case "kSGD" | "kNesterov":
            return {"momentum": updater.momentum, "nesterov": updater.type == "kNesterov"}
        case "kRMSProp":
            return {"alpha": draft.required(updater.rmsprop_conf, "rho"), "eps": updater.delta}
        case "kAdaDelta":
            return {"rho": updater.adadelta_conf.rho, "eps": updater.delta}
        case "kAdam" | "kAdamMax":
            betas = updater.adam_conf if updater.type == "kAdam" else updater.adammax_conf
            return {"betas": [betas.beta1, betas.beta2], "eps": updater.delta}
    return {}  # AdaGrad does not pick up `delta`.


def _rate(rate: Block, draft: SingaDraft, stretch: int) -> dict[str, Any]:
    draft.mark(("optimizer", "lr"), rate.place("base_lr"))
    draft.mark(("optimizer", "schedule"), rate.place())
    if rate.type == "kFixedStep":
        rate.ignore("base_lr")
        return _table(rate.fixedstep_conf, draft, stretch)

    def period(conf: Block) -> int:
        return draft.count(conf, "change_freq") * stretch

    schedule: dict[str, Any] = {}
    match rate.type:
        case "kStep":
            schedule = {"type": "step", "gamma": rate.step_conf.gamma, "step_size": period(rate.step_conf)}
        case "kLinear":
            final = draft.required(rate.linear_conf, "final_lr")
            schedule = {"type": "ramp", "final_lr": final, "decay_steps": period(rate.linear_conf)}
        case "kExponential":
            schedule = {"type": "exponential", "gamma": 0.5 ** (1 / period(rate.exponential_conf))}
        case "kInverse":
            inverse = rate.inverse_conf
            schedule = {"type": "inv", "gamma": inverse.gamma / stretch, "power": inverse.pow}
        case "kInverseT" if rate.inverset_conf.final_lr > 0:
            schedule = {"type": "inv", "gamma": 1 / (rate.inverset_conf.final_lr * stretch), "power": 1}
        case "kInverseT":
            draft.refuse(rate.inverset_conf.place("final_lr"), "kInverseT needs a `final_lr` above 0")
        case "kUserChange":
            kinds = ("kFixed", "kStep", "kFixedStep", "kLinear", "kExponential", "kInverse", "kInverseT")
            draft.refuse_own(rate, "a `learning_rate`", kinds)
    return {"lr": rate.base_lr, "schedule": schedule}


def _table(conf: Block, draft: SingaDraft, stretch: int) -> dict[str, Any]:
    steps, rates = conf.step, conf.step_lr
    if not steps or len(steps) != len(rates):
        draft.refuse(conf.place(), "`fixedstep_conf` needs one `step_lr` for each `step`, and at least one")
        return {}
    later = {"type": "table", "milestones": [step * stretch for step in steps[1:]], "rates": rates[1:]}
    return {"lr": rates[0], "schedule": later if rates[1:] else {}}
