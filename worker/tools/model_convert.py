"""`ps-model convert`: a job as job.yaml, or its weights in another format."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Layout
from pscluster.common.stored.tensorfile import TensorFile
from pscluster.worker.engine.graph.caffe_weights import write_caffemodel
from pscluster.worker.engine.graph.sharded import tables_of
from pscluster.worker.tools.measure.workload import sources_and_graph
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.output_file import replacing

JOB_SUFFIXES, WEIGHT_SUFFIXES = (".yaml", ".yml"), (".safetensors", ".caffemodel", ".h5")


def job_text(opened: OpenedModel) -> str:
    if opened.shape and opened.job.format == "pscluster":
        raise InputError("--shape is for Caffe's and SINGA's files; in a job.yaml, set model.inputs")
    return dataclasses.replace(opened.job, spec=opened.spec).dump()


def convert(opened: OpenedModel, output: Path, *, force: bool) -> dict[str, Any]:
    if output.is_dir():
        output /= "job.yaml"
    suffix = output.suffix.lower()
    if suffix not in JOB_SUFFIXES + WEIGHT_SUFFIXES:
        raise InputError(
            f"--output {output}: the name must end in .yaml for the job, or for its weights in .safetensors, "
            ".caffemodel or .caffemodel.h5"
        )
    if os.path.lexists(output) and not force:
        raise InputError(f"{output} already exists; choose another --output, or add --force to replace it")
    if suffix in JOB_SUFFIXES:
        with replacing(output) as part:
            part.write_text(job_text(opened), encoding="utf-8")
        return {"output": str(output)}
    shapes_known = opened.job.inputs or opened.stored_data()
    graph = opened.graph() if shapes_known else sources_and_graph(opened, quiet=True)[1]
    if tables_of(graph):
        raise InputError(f"{output} cannot hold sharded tables; their rows are in the run's folder `tables`")
    values = Layout(graph.tensors).split(opened.trained(graph))
    with replacing(output) as part:
        if suffix == ".safetensors":
            part.unlink()
            with contextlib.closing(TensorFile.create(part, graph.tensors)) as file:
                for tensor, array in zip(graph.tensors, values, strict=True):
                    file.write(tensor, 0, array.reshape(-1))
        else:
            write_caffemodel(part, graph, values, opened.spec.name)
    return {"output": str(output), "tensors": len(values), "values": sum(array.size for array in values)}
