import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.conftest import ROOT


def test_the_compiled_schemas_are_those_of_the_proto_files(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    folder, fresh = ROOT / "worker/proto", tmp_path / "schemas.binpb"
    words = ["protoc", f"-I{folder}", f"--descriptor_set_out={fresh}", "caffe.proto", "singa.proto"]
    assert protoc.main(words) == 0
    found, due = (FileDescriptorSet.FromString(path.read_bytes()) for path in (folder / fresh.name, fresh))
    assert found == due, "compile the .proto files again, as worker/proto/schema.py says"
