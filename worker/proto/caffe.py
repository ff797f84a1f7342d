"""Caffe's messages, as far as pscluster acts on them: `CAFFE.Datum`, `CAFFE.Solver` and so on."""

from pscluster.worker.proto.schema import Schema

_STORED = """
Shape: 1 dim int64[]
Blob: 7 shape Shape, 5 data float[], 8 double_data double[], 1 num int32, 2 channels int32,
    3 height int32, 4 width int32
Datum: 1 channels int32, 2 height int32, 3 width int32, 4 data bytes, 5 label int32, 6 float_data float*,
    7 encoded bool
SolverState: 1 iter int32, 2 learned_net string, 3 history RawBlob*, 4 current_step int32
# For writing: packed floats are their bytes, so an array need not be taken apart.
RawBlob: 7 shape Shape, 5 data bytes, 1 num int32, 2 channels int32, 3 height int32, 4 width int32
RawLayer: 1 name string, 2 type string, 3 bottom string*, 4 top string*, 7 blobs RawBlob*
RawNet: 1 name string, 100 layer RawLayer*
"""

_SOLVER = """
enum Mode: CPU GPU
enum SnapshotFormat: HDF5 BINARYPROTO
enum SolverType: SGD NESTEROV ADAGRAD RMSPROP ADADELTA ADAM
Solver: 24 net string, 25 net_param Net, 1 train_net string, 21 train_net_param Net, 26 train_state State,
    2 test_net string*, 22 test_net_param Net*, 27 test_state State*, 3 test_iter int32*,
    4 test_interval int32, 32 test_initialization bool = true, 19 test_compute_loss bool,
    7 max_iter int32, 36 iter_size int32 = 1, 5 base_lr float, 8 lr_policy string, 9 gamma float,
    10 power float, 13 stepsize int32, 34 stepvalue int32*,
    40 type string = SGD, 30 solver_type SolverType, 11 momentum float, 39 momentum2 float = 0.999,
    38 rms_decay float = 0.99, 31 delta float = 1e-8, 12 weight_decay float,
    29 regularization_type string = L2, 35 clip_gradients float = -1,
    6 display int32, 33 average_loss int32 = 1, 23 debug_info bool,
    14 snapshot int32, 15 snapshot_prefix string, 28 snapshot_after_train bool = true, 16 snapshot_diff bool,
    37 snapshot_format SnapshotFormat = BINARYPROTO,
    17 solver_mode Mode = GPU, 18 device_id int32, 20 random_seed int64 = -1, 42 weights string*,
    41 layer_wise_reduce bool = true
"""

_NET = """
enum Phase: TRAIN TEST
enum Sharing: STRICT PERMISSIVE
enum OldType: NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN HDF5_DATA HDF5_OUTPUT
    IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MULTINOMIAL_LOGISTIC_LOSS POOLING RELU SIGMOID SOFTMAX
    SOFTMAX_LOSS SPLIT TANH WINDOW_DATA ELTWISE POWER SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA ARGMAX
    THRESHOLD DUMMY_DATA SLICE MVN ABSVAL SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION
State: 1 phase Phase = TEST, 2 level int32, 3 stage string*
Rule: 1 phase Phase, 2 min_level int32, 3 max_level int32, 4 stage string*, 5 not_stage string*
Param: 1 name string, 2 share_mode Sharing, 3 lr_mult float = 1, 4 decay_mult float = 1
Net: 1 name string, 100 layer Layer*, 2 layers OldLayer*, 6 state State, 3 input string*,
    8 input_shape Shape*, 4 input_dim int32*, 5 force_backward bool, 7 debug_info bool
Layer: 1 name string, 2 type string, 3 bottom string*, 4 top string*, 5 loss_weight float*, 6 param Param*,
    8 include Rule*, 9 exclude Rule*, 10 phase Phase, 11 propagate_down bool*,
    100 transform_param Transform, 101 loss_param Loss, 102 accuracy_param Accuracy, 104 concat_param Concat,
    105 contrastive_loss_param Contrastive, 106 convolution_param Convolution, 107 data_param Data,
    108 dropout_param Dropout, 109 dummy_data_param DummyData, 110 eltwise_param Eltwise,
    112 hdf5_data_param Hdf5Data, 115 image_data_param ImageData, 117 inner_product_param InnerProduct,
    118 lrn_param Lrn, 119 memory_data_param MemoryData, 121 pooling_param Pooling, 122 power_param Power,
    123 relu_param Relu, 124 sigmoid_param Plain, 125 softmax_param Softmax, 126 slice_param Slice,
    127 tanh_param Plain, 131 prelu_param Prelu, 133 reshape_param Reshape, 135 flatten_param Flatten,
    138 tile_param Tile, 139 batch_norm_param BatchNorm, 140 elu_param Elu, 141 bias_param Bias,
    142 scale_param Scale, 143 input_param Input, 144 crop_param Crop, 103 argmax_param ArgMax,
    111 exp_param Exp, 114 hinge_loss_param Hinge, 120 mvn_param Mvn, 128 threshold_param Threshold,
    134 log_param Exp, 136 reduction_param Reduction, 147 swish_param Swish, 148 clip_param Clip
OldLayer: 4 name string, 5 type OldType, 2 bottom string*, 3 top string*, 35 loss_weight float*,
    32 include Rule*, 33 exclude Rule*, 7 blobs_lr float*, 8 weight_decay float*, 1001 param string*,
    1002 blob_share_mode Sharing*, 1 layer OldestLayer,
    36 transform_param Transform, 42 loss_param Loss, 27 accuracy_param Accuracy, 9 concat_param Concat,
    40 contrastive_loss_param Contrastive, 10 convolution_param Convolution, 11 data_param Data,
    12 dropout_param Dropout, 26 dummy_data_param DummyData, 24 eltwise_param Eltwise,
    13 hdf5_data_param Hdf5Data, 15 image_data_param ImageData, 17 inner_product_param InnerProduct,
    18 lrn_param Lrn, 22 memory_data_param MemoryData, 19 pooling_param Pooling, 21 power_param Power,
    30 relu_param Relu, 38 sigmoid_param Plain, 39 softmax_param Softmax, 31 slice_param Slice,
    37 tanh_param Plain, 23 argmax_param ArgMax, 41 exp_param Exp, 29 hinge_loss_param Hinge,
    34 mvn_param Mvn, 25 threshold_param Threshold
OldestLayer: 1 name string, 2 type string
"""

_BLOCKS = """
enum Engine: DEFAULT CAFFE CUDNN
enum Fan: FAN_IN FAN_OUT AVERAGE
enum Backend: LEVELDB LMDB
enum Pool: MAX AVE STOCHASTIC
enum Rounding: CEIL FLOOR
enum Region: ACROSS_CHANNELS WITHIN_CHANNEL
enum Operation: PROD SUM MAX
enum Normalization: FULL VALID BATCH_SIZE NONE
enum Norm: L1=1 L2
enum Summary: SUM=1 ASUM SUMSQ MEAN
Filler: 1 type string = constant, 2 value float, 3 min float, 4 max float = 1, 5 mean float, 6 std float = 1,
    7 sparse int32 = -1, 8 variance_norm Fan
Transform: 1 scale float = 1, 2 mirror bool, 3 crop_size uint32, 4 mean_file string, 5 mean_value float*,
    6 force_color bool, 7 force_gray bool
Data: 1 source string, 4 batch_size uint32, 8 backend Backend, 7 rand_skip uint32, 10 prefetch uint32 = 4,
    9 force_encoded_color bool, 2 scale float = 1, 3 mean_file string, 5 crop_size uint32, 6 mirror bool
ImageData: 1 source string, 4 batch_size uint32 = 1, 12 root_folder string, 9 new_height uint32,
    10 new_width uint32, 11 is_color bool = true, 8 shuffle bool, 7 rand_skip uint32,
    2 scale float = 1, 3 mean_file string, 5 crop_size uint32, 6 mirror bool
Hdf5Data: 1 source string, 2 batch_size uint32, 3 shuffle bool
MemoryData: 1 batch_size uint32, 2 channels uint32, 3 height uint32, 4 width uint32
DummyData: 6 shape Shape*, 1 data_filler Filler*, 2 num uint32*, 3 channels uint32*, 4 height uint32*,
    5 width uint32*
Input: 1 shape Shape*
Convolution: 1 num_output uint32, 2 bias_term bool = true, 5 group uint32 = 1, 16 axis int32 = 1,
    4 kernel_size uint32*, 11 kernel_h uint32, 12 kernel_w uint32, 6 stride uint32*, 13 stride_h uint32,
    14 stride_w uint32, 3 pad uint32*, 9 pad_h uint32, 10 pad_w uint32, 18 dilation uint32*,
    7 weight_filler Filler, 8 bias_filler Filler, 15 engine Engine, 17 force_nd_im2col bool
Pooling: 1 pool Pool, 12 global_pooling bool, 13 round_mode Rounding, 11 engine Engine,
    2 kernel_size uint32, 5 kernel_h uint32, 6 kernel_w uint32, 3 stride uint32 = 1, 7 stride_h uint32,
    8 stride_w uint32, 4 pad uint32, 9 pad_h uint32, 10 pad_w uint32,
    1000 ceil_mode bool = true  # What forks call round_mode, in text files.
Lrn: 1 local_size uint32 = 5, 2 alpha float = 1, 3 beta float = 0.75, 5 k float = 1, 4 norm_region Region,
    6 engine Engine
InnerProduct: 1 num_output uint32, 2 bias_term bool = true, 5 axis int32 = 1, 6 transpose bool,
    3 weight_filler Filler, 4 bias_filler Filler
Plain: 1 engine Engine
Relu: 1 negative_slope float, 2 engine Engine
Elu: 1 alpha float = 1
Prelu: 1 filler Filler, 2 channel_shared bool
Dropout: 1 dropout_ratio float = 0.5
BatchNorm: 1 use_global_stats bool, 2 moving_average_fraction float = 0.999, 3 eps float = 1e-5,
    1000 scale_bias bool, 1001 scale_filler Filler, 1002 bias_filler Filler, 1003 engine Engine  # Of forks.
Scale: 1 axis int32 = 1, 2 num_axes int32 = 1, 3 filler Filler, 4 bias_term bool, 5 bias_filler Filler
Bias: 1 axis int32 = 1, 2 num_axes int32 = 1, 3 filler Filler
Eltwise: 1 operation Operation = SUM, 2 coeff float*, 3 stable_prod_grad bool = true
Concat: 2 axis int32 = 1, 1 concat_dim uint32 = 1
Slice: 3 axis int32 = 1, 1 slice_dim uint32 = 1, 2 slice_point uint32*
Crop: 1 axis int32 = 2, 2 offset uint32*
Tile: 1 axis int32 = 1, 2 tiles int32
Flatten: 1 axis int32 = 1, 2 end_axis int32 = -1
Reshape: 1 shape Shape, 2 axis int32, 3 num_axes int32 = -1
Power: 1 power float = 1, 2 scale float = 1, 3 shift float
Exp: 1 base float = -1, 2 scale float = 1, 3 shift float
Swish: 1 beta float = 1
Clip: 1 min float, 2 max float
Threshold: 1 threshold float
ArgMax: 1 out_max_val bool, 2 top_k uint32 = 1, 3 axis int32
Mvn: 1 normalize_variance bool = true, 2 across_channels bool, 3 eps float = 1e-9
Reduction: 1 operation Summary, 2 axis int32, 3 coeff float = 1
Hinge: 1 norm Norm
Softmax: 2 axis int32 = 1, 1 engine Engine
Accuracy: 1 top_k uint32 = 1, 2 axis int32 = 1, 3 ignore_label int32
Loss: 1 ignore_label int32, 3 normalization Normalization = VALID, 2 normalize bool
Contrastive: 1 margin float = 1, 2 legacy_version bool
"""

CAFFE = Schema("caffe", _STORED + _SOLVER + _NET + _BLOCKS)
