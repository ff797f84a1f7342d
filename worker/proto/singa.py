"""SINGA 0.3's messages (`SINGA.Record`, `SINGA.Job`), and its checkpoint files."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from pscluster.common.model.tensors import Floats
from pscluster.worker.proto.binary import FIXED32, SIZED, Malformed, fields, mapped
from pscluster.worker.proto.schema import Schema

_STORED = """
Record: 1 shape int32*, 2 label int32, 3 pixel bytes, 4 data float[]
# Packed floats are their bytes, so with these an array need not be taken apart.
RawRecord: 1 shape int32*, 2 label int32, 3 pixel bytes, 4 data bytes
RawBlob: 1 shape int32*, 2 data bytes
Checkpoint: 3 version int32*, 4 name string*, 5 blob RawBlob*
"""

# A job is only ever read as text, so these numbers are not SINGA's.
_JOB = """
enum Algorithm: kUserAlg kBP kBPTT kCD
enum Rule: kUserUpdater kSGD kNesterov kAdaGrad kRMSProp kAdaDelta kAdam kAdamMax
enum Change: kUserChange kFixed kStep kFixedStep kLinear kExponential kInverse kInverseT
Job: 1 name string, 2 neuralnet Net, 3 updater Updater, 4 cluster Cluster, 5 train_one_batch Training,
    6 train_steps int32, 7 disp_freq int32, 8 disp_after int32,
    9 test_freq int32, 10 test_steps int32, 11 test_after int32,
    12 validate_freq int32, 13 validate_steps int32, 14 validate_after int32,
    15 checkpoint_freq int32, 16 checkpoint_after int32, 17 checkpoint_path string*, 18 gpu int32*,
    19 reset_param_version bool = true, 20 warmup_steps int32, 21 debug bool,
    22 num_openblas_threads int32 = 1, 23 resume bool, 24 step int32, 25 id int32
Training: 1 alg Algorithm, 2 user_alg string, 3 cd_conf Divergence
Divergence: 1 cd_k int32 = 1
Cluster: 1 nworker_groups int32 = 1, 2 nworkers_per_group int32 = 1, 3 nserver_groups int32 = 1,
    4 nservers_per_group int32 = 1, 5 nworkers_per_procs int32 = 1, 6 nworkers_per_process int32 = 1,
    7 nservers_per_procs int32 = 1, 8 nservers_per_process int32 = 1, 9 server_worker_separate bool,
    10 sync_freq int32 = 1, 11 share_memory bool = true, 12 workspace string, 13 start_port int32,
    14 poll_time int32
Updater: 1 type Rule, 2 user_type string, 3 learning_rate Rate, 4 momentum float, 5 weight_decay float,
    6 delta float = 1e-8, 7 clip_low float, 8 clip_high float, 9 rmsprop_conf Rho, 10 adadelta_conf Rho,
    11 adam_conf Betas, 12 adammax_conf Betas
Rho: 1 rho float = 0.9
Betas: 1 beta1 float = 0.9, 2 beta2 float = 0.999
Rate: 1 type Change, 2 user_type string, 3 base_lr float = 0.01, 4 step_conf Step, 5 fixedstep_conf Table,
    6 linear_conf Linear, 7 exponential_conf Halving, 8 inverse_conf Inverse, 9 inverset_conf InverseT
Step: 1 gamma float = 1, 2 change_freq int32
Table: 1 step int32*, 2 step_lr float*
Linear: 1 change_freq int32, 2 final_lr float
Halving: 1 change_freq int32
Inverse: 1 gamma float = 1, 2 pow float
InverseT: 1 final_lr float
"""

_NET = """
enum Phase: kUnknown kTrain kVal kTest=4 kDeploy=256
enum Link: kUnrollOneToOne=1 kUnrollOneToAll kUnrollFirstToLast
enum Filler: kUserInit kConstant kGaussian kUniform kGaussianSqrtFanIn kUniformSqrtFanIn kUniformSqrtFanInOut
enum ParamKind: kParam kUser
enum Pool: MAX AVG
enum Function: RELU=1 SIGMOID TANH STANH
enum Kind: kUserLayer kRecordInput kCSVInput kImagePreprocess kCharRNN kRNNLabel kOneHot kRNNDummy
    kConvolution kCConvolution kCudnnConv kPooling kCPooling kCudnnPool kLRN kCudnnLRN kInnerProduct
    kReLU kSigmoid kSTanh kActivation kCudnnActivation kDropout kBM kCudnnBM kSoftmax kCudnnSoftmax
    kEmbedding kGRU kRBMVis kRBMHid kSoftmaxLoss kCudnnSoftmaxLoss kEuclideanLoss kAccuracy
    kArgSort kCSVOutput kRecordOutput kCharRNNOutput kDummy kSlice kConcate kSplit kBridgeSrc kBridgeDst
    kShardData kLMDBData kLabel kMnist kRGBImage kPrefetch
Net: 1 layer Layer*, 2 partition_dim int32, 3 unroll_len int32 = 1
Layer: 1 name string, 2 type Kind, 3 user_type string, 4 srclayers string*, 5 param Param*,
    6 include Phase*, 7 exclude Phase*, 8 partition_dim int32 = -1, 9 share_src_blobs bool,
    10 unroll_len int32 = 1, 11 unroll_conn_type Link*, 12 shift int32*,
    13 store_conf Store, 14 rgbimage_conf Image, 15 char_rnn_conf Characters, 16 onehot_conf OneHot,
    17 rnn_dummy_conf Sampler, 18 convolution_conf Convolution, 19 pooling_conf Pooling, 20 lrn_conf Lrn,
    21 innerproduct_conf Product, 22 relu_conf Relu, 23 activation_conf Activation, 24 dropout_conf Dropout,
    25 embedding_conf Embedding, 26 gru_conf Gru, 27 rbm_conf Rbm, 28 softmaxloss_conf Loss,
    29 argsort_conf Best, 30 concate_conf Join, 31 split_conf Split, 32 dummy_conf Dummy,
    33 softmax_conf Softmax, 34 slice_conf Slice, 35 sharddata_conf OldData, 36 lmdbdata_conf OldData,
    37 mnist_conf Mnist, 38 prefetch_conf Prefetch
Param: 1 name string, 2 init Init, 3 lr_scale float = 1, 4 wd_scale float = 1, 5 share_from string,
    6 type ParamKind, 7 user_type string, 8 partition_dim int32, 9 shape int32*
Init: 1 type Filler, 2 user_type string, 3 value float = 1, 4 mean float, 5 std float = 1, 6 low float = -1,
    7 high float = 1
Store: 1 backend string, 2 path string, 3 batchsize int32*, 4 shape int32*, 5 mean_file string,
    6 std_file string, 7 mean_value float, 8 std_value float, 9 random_skip int32, 10 prefetching bool,
    11 has_label bool = true, 12 separator string, 13 encoded bool
Image: 1 scale float = 1, 2 cropsize int32, 3 mirror bool, 4 meanfile string
Characters: 1 path string, 2 vocab_path string, 3 unroll_len int32 = 50, 4 batchsize int32 = 1
OneHot: 1 vocab_size int32
Sampler: 1 dynamic_srclayer string, 2 shape int32*, 3 integer bool, 4 low float, 5 high float
Convolution: 1 num_filters int32, 2 kernel int32 = 3, 3 kernel_x int32 = 3, 4 kernel_y int32 = 3,
    5 pad int32, 6 pad_x int32, 7 pad_y int32, 8 stride int32 = 1, 9 stride_x int32 = 1,
    10 stride_y int32 = 1, 11 bias_term bool = true, 12 workspace_byte_limit int32
Pooling: 1 pool Pool, 2 kernel int32 = 3, 3 kernel_x int32 = 3, 4 kernel_y int32 = 3,
    5 pad int32, 6 pad_x int32, 7 pad_y int32, 8 stride int32 = 2, 9 stride_x int32 = 2, 10 stride_y int32 = 2
Lrn: 1 local_size int32 = 5, 2 alpha float = 1, 3 beta float = 0.75, 4 knorm float = 1
Product: 1 num_output int32, 2 transpose bool, 3 bias_term bool = true
Relu: 1 negative_slope float
Activation: 1 type Function
Dropout: 1 dropout_ratio float = 0.5
Embedding: 1 vocab_size int32, 2 feature_dim int32 = 100
Gru: 1 dim_hidden int32, 2 bias_term bool = true
Rbm: 1 hdim int32, 2 gaussian bool, 3 bias_term bool = true
Loss: 1 topk int32 = 1, 2 scale float = 1
Best: 1 topk int32 = 1
Join: 1 concate_dim int32, 2 num_concates int32
Split: 1 num_splits int32
Softmax: 1 num_softmax_per_instance int32 = 1
Slice: 1 slice_dim int32, 2 num_slices int32
OldData: 1 path string, 2 batchsize int32, 3 random_skip int32
Mnist: 1 norm_a float, 2 norm_b float, 3 kernel int32, 4 sigma float, 5 alpha float, 6 beta float,
    7 gamma float, 8 resize int32, 9 elastic_freq int32
Prefetch: 1 sublayers Layer*
Dummy: 1 input bool, 2 output bool, 3 shape int32*
"""

SINGA = Schema("singa", _STORED + _JOB + _NET)

_PREFIX = "0#"
"""Of a stored name: it is the first unrolled copy's."""
_NAME, _BLOB, _SHAPE, _DATA = 4, 5, 1, 2


def read_checkpoint(path: Path | str) -> dict[str, Floats]:
    """Read-only views of the file, by plain name and in SINGA's shapes. Raises Malformed."""
    found = [field for field in fields(mapped(path)) if field.kind == SIZED]
    names = [bytes(field.body[:4096]).decode(errors="replace") for field in found if field.number == _NAME]
    blobs = [field.body for field in found if field.number == _BLOB]
    if not names:
        raise Malformed("holds no parameters, or is not a SINGA checkpoint")
    if len(names) != len(blobs):
        raise Malformed(f"is truncated: it names {len(names)} parameters and holds {len(blobs)}")
    return {
        name.removeprefix(_PREFIX): _read_blob(name, blob) for name, blob in zip(names, blobs, strict=True)
    }


def _read_blob(name: str, blob: memoryview) -> Floats:
    from google.protobuf.message import DecodeError

    found = list(fields(blob))
    parts = [field.body for field in found if field.number == _DATA and field.kind in (SIZED, FIXED32)]
    data = parts[0] if len(parts) == 1 else b"".join(parts)
    axes = [field.whole for field in found if field.number == _SHAPE]
    try:
        shape = tuple(SINGA.RawBlob.FromString(b"".join(axes)).shape) if sum(map(len, axes)) < 64 else ()
    except DecodeError:
        shape = ()
    if not shape or min(shape) < 1 or len(shape) > 8 or 4 * math.prod(shape) != len(data):
        raise Malformed(f"is damaged: the values of {name[:100]!r} do not fill its shape")
    return np.frombuffer(data, "<f4").reshape(shape)


def checkpoint_parts(tensors: Iterable[tuple[str, Floats]], step: int) -> Iterator[bytes]:
    """A checkpoint's bytes, a tensor at a time: messages end to end are read as one."""
    for name, values in tensors:
        shape = values.shape if values.ndim < 3 else (len(values), values[0].size)  # Filters are rows.
        blob = SINGA.RawBlob(shape=shape, data=values.astype("<f4", copy=False).tobytes())
        yield SINGA.Checkpoint(version=[step], name=[_PREFIX + name], blob=[blob]).SerializeToString()
