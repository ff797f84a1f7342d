"""The message classes of caffe.proto and singa.proto, as in `CAFFE.Datum` and `SINGA.Job`.

They are built from schemas.binpb, which suits every version of protobuf and spares users the compiler.
After a change to a .proto file, run this in their folder:

    python -m grpc_tools.protoc -I. --descriptor_set_out=schemas.binpb caffe.proto singa.proto
"""

import functools
from importlib.resources import files
from typing import Any


@functools.cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory

    compiled = (files("pscluster.worker.proto") / "schemas.binpb").read_bytes()
    return message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(compiled).file)


class Schema:
    """One file's messages as attributes. protobuf is not loaded until the first is asked for."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _classes()[f"{self._package}.{name}"]


CAFFE, SINGA = Schema("caffe"), Schema("singa")
