"""A net's `param` blocks: who shares with whom, and how each tensor starts."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pscluster.worker.compat.singa.checks import SingaDraft
from pscluster.worker.proto.text import Block

_FANS = {"kGaussianSqrtFanIn": "in", "kUniformSqrtFanIn": "in", "kUniformSqrtFanInOut": "sum"}
_FILLERS = ("kConstant", "kGaussian", "kUniform", *_FANS)


class Params:
    """Knows the owner of each param of one phase. A param that shares takes its owner's name and settings."""

    def __init__(self, layers: Sequence[Block], draft: SingaDraft, *, has_checkpoints: bool) -> None:
        self._draft, self._has_checkpoints = draft, has_checkpoints
        self._named: dict[str, Block] = {}
        params = [param for layer in layers for param in layer.param]
        for param in params:
            if param.name and (first := self._named.setdefault(param.name, param)) is not param:
                why = f"line {first.place().line} has a param {param.name!r} too"
                draft.refuse(param.place("name"), f"{why}; rename one, and tie them with `share_from`")
        self._owners = {param: self._find_owner(param) for param in params}
        self._sharers = Counter(self._owners.values())

    def owner(self, param: Block) -> Block:
        return self._owners[param]

    def gradient_mults(self) -> dict[str, float]:
        """Returns a multiplier for each tied tensor, so that it gets the mean of its sharers' gradients."""
        return {owner.name: 1 / count for owner, count in self._sharers.items() if count > 1}

    def settings(self, param: Block, *, matrix: bool, learned: bool = True) -> dict[str, Any]:
        """Returns an entry of a layer's `params`."""
        owner = self._owners[param]
        if owner.type != "kParam" or owner.user_type:
            self._draft.refuse_own(owner, "a param", ["kParam"])
        settings = {"name": owner.name or None, "init": self._init(owner, matrix)}
        for key, value in (("lr_mult", owner.lr_scale), ("decay_mult", owner.wd_scale)):
            if learned and value != 1:
                settings[key] = value
        return {key: value for key, value in settings.items() if value is not None}

    def _find_owner(self, param: Block) -> Block:
        seen = {param}
        while param.share_from:
            source = self._named.get(param.share_from) or self._named.get(param.share_from.removeprefix("0#"))
            if source is None or source in seen:
                why = "leads in a circle" if source else "is not a param of this net"
                self._draft.refuse(param.place("share_from"), f"{param.share_from!r} {why}; name the owner")
                break
            seen.add(param := source)
        return param

    def _init(self, owner: Block, matrix: bool) -> Any:
        if not owner.has("init"):
            if not (self._has_checkpoints or owner.share_from or any(owner.unknown())):
                why = f"the param {owner.name!r} has no `init`, no `share_from` and no `checkpoint_path`"
                self._draft.refuse(owner.place(), f"{why} to come from; add one of them")
            return "loaded"
        init = owner.init
        kind, value = init.type, init.value
        if kind not in _FILLERS:
            self._draft.refuse_own(init, "an `init`", _FILLERS)
        if kind in _FANS and not matrix:
            self._draft.refuse(
                init.place("type"), f"{kind} is for a weight matrix; use kUniform or kGaussian"
            )
        fan = {"fan": _FANS[kind]} if kind in _FANS else {}
        if kind.startswith("kGaussian"):
            return {"type": "gaussian", "mean": value * init.mean, "std": abs(value * init.std), **fan}
        if kind.startswith("kUniform"):
            value *= math.sqrt(3) if kind == "kUniformSqrtFanIn" else 1
            low, high = sorted((value * init.low, value * init.high))
            return {"type": "uniform", "min": low, "max": high, **fan}
        return value
