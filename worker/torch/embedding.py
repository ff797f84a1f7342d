"""PyTorch modules whose rows lie on the servers. A forward pass fetches only those of its keys."""

import functools
import logging
import math
import numbers
import os
from collections.abc import Callable
from typing import Any, Literal, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats, TableSpec
from pscluster.common.stored.table_files import StoredTable
from pscluster.common.tables.terms import Keys, TableOptions, check_table, initial_rows

log = logging.getLogger(__name__)

_OWN_OPTIONS: dict[str, dict[str, Any]] = {
    "sgd": {},
    "adagrad": {"eps": 1e-10, "lr_decay": 0.0, "initial_accumulator_value": 0.0},
    "adam": {"eps": 1e-8, "betas": (0.9, 0.999)},
}


class Source:
    """Gives the rows of distinct keys. A copy of its module reads the same table, and trains none."""

    def __init__(
        self, module: nn.Module, kind: Literal["first", "job", "export"], read: Callable[[Keys], Floats]
    ) -> None:
        self.owner, self.kind, self.read = id(module), kind, read

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class _Fetched(torch.autograd.Function):
    """Makes fetched rows part of the graph, and hands their gradient to their module."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, rows: Tensor, module: "TableModule", keys: Keys) -> Tensor:
        ctx.module, ctx.keys = module, keys
        ctx.outer = torch._C._current_graph_task_id()  # Reentrant checkpointing runs this within a backward.
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        backward = ctx.outer if ctx.outer >= 0 else torch._C._current_graph_task_id()
        ctx.module._record(ctx.keys, gradient, backward)
        return torch.zeros_like(ctx.module.anchor), None, None, None


class _Repeated(torch.autograd.Function):
    """`F.embedding` for float32 on the CPU, where that takes several times as long."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor) -> Tensor:
        from pscluster.common.tables.kernels import take_rows

        ctx.places, ctx.shape = places, rows.shape
        out = torch.empty(*places.shape, rows.shape[1], dtype=torch.float32, device="cpu")
        take_rows(out.view(-1, rows.shape[1]).numpy(), places.view(-1).numpy(), rows.detach().numpy())
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from pscluster.common.tables.kernels import add_rows

        total, each = np.zeros(ctx.shape, np.float32), gradient.detach().contiguous().view(-1, ctx.shape[1])
        add_rows(total, ctx.places.view(-1).numpy(), each.numpy(), 1)
        return torch.from_numpy(total), None


def _number(table: str, name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real | Tensor)
        or not low <= float(value) < high
    ):
        limit = "" if low < 0 else " from 0 to below 1" if high == 1 else ", and at least 0"
        raise InputError(f"{name} of the table {table} must be a finite number{limit}, not {value!r}")
    return float(value)


class TableModule(nn.Module):
    """What both modules share. `lr` may be changed at the top of the loop's body, on every worker alike.

    Its one parameter, `anchor`, has no values. It follows `to()`, `requires_grad_()` and `zero_grad()`.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: str = "adagrad",
        lr: float = 0.05,
        *,
        std: float = 0.01,
        mean: float = 0.0,
        padding_idx: int | None = None,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        dim, padding_idx = (cast(Any, int(n) if isinstance(n, np.integer) else n) for n in (dim, padding_idx))
        spread = _number(name, "std", std, high=1e30), _number(name, "mean", mean, -1e30, 1e30)
        self.spec = TableSpec(name, dim, cast(Any, optimizer), *spread)
        check_table(self.spec)
        for unknown in options.keys() - _OWN_OPTIONS[optimizer].keys():
            known = ", ".join(["lr", "weight_decay", *_OWN_OPTIONS[optimizer]])
            raise InputError(f"the table {name} has no option {unknown}; those of {optimizer} are {known}")
        if padding_idx is not None and not (isinstance(padding_idx, int) and -(2**63) <= padding_idx < 2**63):
            raise InputError(f"padding_idx of the table {name} must be an int64 key, not {padding_idx!r}")
        own: dict[str, Any] = {**_OWN_OPTIONS[optimizer], **options, "weight_decay": weight_decay}
        betas = own.pop("betas", (0.9, 0.999))
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise InputError(f"betas of the table {name} must be two numbers, not {betas!r}")
        first, second = (_number(name, "each of betas", beta, high=1) for beta in betas)
        checked = {key: _number(name, key, value) for key, value in own.items()}
        self._options = TableOptions(_number(name, "lr", lr), beta1=first, beta2=second, **checked)
        if not np.float32(self._options.eps):
            raise InputError(f"eps of the table {name} must be above 0, or a zero gradient would give NaN")
        self.embedding_dim, self.lr, self.padding_idx = dim, lr, padding_idx
        self.anchor = nn.Parameter(torch.empty(0))
        self.source = Source(self, "first", functools.partial(initial_rows, self.spec, 0))
        self._gradients: list[tuple[Keys, Tensor]] = []
        self._backward, self._warned = -1, False

    def extra_repr(self) -> str:
        return f"{self.spec.name!r}, {self.spec.dim}, optimizer={self.spec.rule!r}, lr={self.lr}"

    def options(self) -> TableOptions:
        return self._options._replace(lr=_number(self.spec.name, "lr", self.lr))

    def load(self, folder: str | os.PathLike[str]) -> Self:
        """Reads rows from an export from now on, for inference. `folder` is a run's `tables`."""
        stored = StoredTable(os.path.join(folder, self.spec.name))
        if stored.spec.dim != self.spec.dim:
            raise InputError(
                f"the table {self.spec.name} in {folder} has rows of {stored.spec.dim} values, "
                f"not {self.spec.dim}"
            )
        self.source = Source(self, "export", stored.lookup)
        return self

    def connect(self, read: Callable[[Keys], Floats]) -> None:
        """To a job's table. Copies that were made of this module earlier follow, but not its original."""
        if self.source.owner == id(self):
            self.source.kind, self.source.read = "job", read
        else:
            self.source = Source(self, "job", read)

    def take_gradients(self) -> list[tuple[Keys, Floats]] | None:
        """On the host, those of each forward pass that backward has reached. None if there was none."""
        found, self._gradients = self._gradients, []
        if self.anchor.grad is None or not found:
            return None
        pairs = [(keys, rows.to("cpu", torch.float32).contiguous().numpy()) for keys, rows in found]
        if self.padding_idx is None:
            return pairs
        return [(keys[keys != self.padding_idx], rows[keys != self.padding_idx]) for keys, rows in pairs]

    def _record(self, keys: Keys, gradient: Tensor, backward: int) -> None:
        if (self.source.kind, self.source.owner) != ("job", id(self)):
            if not self._warned:
                log.warning(
                    "the table %s has a gradient that nothing will apply. A table trains only within the "
                    "loop over job.batches(), as a submodule of the model that join() got (in an "
                    "nn.ModuleList, not a list). If it is not meant to, call its requires_grad_(False)",
                    self.spec.name,
                )
            self._warned = True
            return
        if backward != self._backward and self.anchor.grad is None:  # The gradients have been zeroed.
            self._gradients = []
        self._backward = backward
        self._gradients.append((keys, gradient.detach()))

    def _fetch(self, keys: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """The distinct keys' rows, each key's place among them, and the place of the padding."""
        from pscluster.common.tables.gradient import distinct

        if (
            not isinstance(keys, Tensor)
            or keys.is_floating_point()
            or keys.is_complex()
            or keys.dtype == torch.bool
        ):
            kind = keys.dtype if isinstance(keys, Tensor) else f"a {type(keys).__name__}"
            raise InputError(
                f"the keys of the table {self.spec.name} must be a tensor of whole numbers, not {kind}; keep "
                "them as int64 from the start, since a float cannot hold a large key"
            )
        own, places = distinct(keys.to("cpu", torch.int64).contiguous().view(-1).numpy())
        values = self.source.read(own)
        padding = None
        for padding in (
            np.flatnonzero(own == self.padding_idx).tolist() if self.padding_idx is not None else ()
        ):
            values[padding] = 0
        rows = torch.from_numpy(values).to(self.anchor.device, self.anchor.dtype)
        if torch.is_grad_enabled() and self.anchor.requires_grad:
            rows = _Fetched.apply(self.anchor, rows, self, own)
        return rows, torch.from_numpy(places).to(self.anchor.device).view(keys.shape), padding


class Embedding(TableModule):
    """As `nn.Embedding(sparse=True)` with a row for every int64, under its own sparse optimiser."""

    @torch._disable_dynamo
    def forward(self, keys: Tensor) -> Tensor:
        """The keys may be on the CPU, whatever device the module is on."""
        rows, places, _ = self._fetch(keys)
        plain = rows.is_cpu and rows.dtype == torch.float32
        return cast(Tensor, _Repeated.apply(rows, places)) if plain else F.embedding(places, rows)


class EmbeddingBag(TableModule):
    """As `nn.EmbeddingBag(sparse=True)`. An empty bag gives zeros."""

    def __init__(
        self, *arguments: Any, mode: str = "mean", include_last_offset: bool = False, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        if mode not in ("sum", "mean", "max"):
            raise InputError(f"the mode of the table {self.spec.name} must be sum, mean or max, not {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    @torch._disable_dynamo
    def forward(
        self, keys: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, places, padding = self._fetch(keys)
        if not places.numel() and (places.dim() == 2 or offsets is not None):
            bags = len(places) if offsets is None else len(offsets) - self.include_last_offset
            return rows.sum(0).repeat(bags, 1)
        return F.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places),
            mode=self.mode,
            per_sample_weights=None if per_sample_weights is None else per_sample_weights.to(rows),
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def tables_in(model: Any) -> list[TableModule]:
    return (
        [own for own in model.modules() if isinstance(own, TableModule)]
        if isinstance(model, nn.Module)
        else []
    )
