"""The tables of a graph's sharded embeddings, and their optimisers. It loads neither Numba nor CuPy."""

from typing import NamedTuple

from msgspec.structs import replace

from pscluster.common.errors import InputError, Key
from pscluster.common.model.tensors import Model, TableSpec
from pscluster.common.optim.update import Hyper
from pscluster.common.spec.learning_rate import learning_rate
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.common.tables.terms import STATE, TableOptions, check_table, check_tables
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.layers.base import Layer
from pscluster.worker.engine.layers.embedding import EmbeddingLayer


class Sharded(NamedTuple):
    """A table as its first layer has it. The spec's rule is settled by `declare_tables`."""

    spec: TableSpec
    layer: EmbeddingLayer
    key: Key


def table_name(layer: Layer) -> str | None:
    if isinstance(layer, EmbeddingLayer) and layer.options.sharded:
        return layer.options.table or layer.name
    return None


def tables_of(graph: Graph) -> list[Sharded]:
    """Returns the graph's tables.

    Raises InputError for layers that do not agree on a table, or whose keys do not come from the data.
    """
    found: dict[str, Sharded] = {}
    for phase in graph.phases.values():
        for node in phase.nodes:
            if not (name := table_name(node.layer)):
                continue
            assert isinstance(node.layer, EmbeddingLayer) and node.layer.options.spread
            if node.inputs[0] not in phase.inputs:
                raise InputError(
                    f"{node.layer.name} is sharded, so its keys must come straight from the data, not from "
                    f"{node.inputs[0]}; name a `categorical` input in its `inputs`",
                    key=node.key,
                )
            spec = TableSpec(name, node.layer.options.units, "sgd", *node.layer.options.spread)
            first = found.setdefault(name.lower(), Sharded(spec, node.layer, node.key))
            if (spec, _training(node.layer)) != (first.spec, _training(first.layer)):
                raise InputError(
                    f"{node.layer.name} shares the table {name} with {first.layer.name}; give both the same "
                    "units, init, optimizer and multipliers",
                    key=node.key,
                )
            try:
                check_table(spec)
            except InputError as error:
                raise InputError(str(error), key=node.key) from None
    return list(found.values())


def _training(layer: EmbeddingLayer) -> tuple[OptimizerSpec | None, float, float]:
    anchor = layer.tensors[0].spec
    return layer.options.optimizer, anchor.lr_mult, anchor.decay_mult


def declare_tables(model: Model, graph: Graph, job: OptimizerSpec) -> Model:
    """Adds the graph's tables to `model`. Raises InputError for what they cannot be trained with."""
    specs = []
    for spec, layer, key in tables_of(graph):
        own = layer.options.optimizer
        optimizer = own or job
        odd = [key for key, value in optimizer.options().items() if value and key not in TableOptions._fields]
        if optimizer.type not in STATE or odd or (own and own.clip_norm):
            detail = f" with {odd[0] if odd else 'its own clip_norm'}" if optimizer.type in STATE else ""
            raise InputError(
                f"a sharded table is trained by plain sgd, adagrad or adam, not by {optimizer.type}{detail}; "
                f"give {layer.name} one of those, as in `optimizer: {{type: adagrad, lr: 0.05}}`",
                key=(*key, "optimizer") if own else key,
            )
        _check_sources(graph, layer, key)
        specs.append(replace(spec, rule=optimizer.type))
    check_tables(model := replace(model, tables=tuple(specs)))
    return model


def _check_sources(graph: Graph, layer: EmbeddingLayer, key: Key) -> None:
    for phase in graph.phases.values():
        for node in (node for node in phase.nodes if table_name(node.layer) == table_name(layer)):
            if not phase.inputs[node.inputs[0]].integer:
                raise InputError(
                    f"the keys of {node.layer.name} must be int64, which no float can hold, and "
                    f"`{node.inputs[0]}` is not; list their columns under the data's `categorical`, or store "
                    "them as integers",
                    key=node.key,
                )
    if graph.weights and layer.tensors[0].spec.name not in graph.check_weights():
        raise InputError(
            f"these weights were trained with the table of {layer.name}, whose rows a new run cannot start "
            "from; go on with --resume, or rename the layer to start its table afresh",
            key=("model", "weights"),
        )


def table_options(tables: list[Sharded], job: OptimizerSpec, step: int, steps: int) -> Hyper:
    found = []
    for table in tables:
        own, rate, decay = _training(table.layer)
        given = {key: value for key, value in (own or job).options().items() if key in TableOptions._fields}
        given["lr"] = rate * learning_rate(own or job, step, steps)
        given["weight_decay"] *= decay
        found.append(tuple(TableOptions(**given)))
    return tuple(found)
