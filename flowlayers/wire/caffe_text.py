"""Caffe's nets and solvers, as .prototxt files hold them, with the fields of its forks that we act on."""

from flowlayers.wire.text import TextSchema

_OLD_TRANSFORM = "scale:double=1 mean_file:string crop_size:uint32 mirror:bool"
_SIDES = "kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32 pad_h:uint32 pad_w:uint32"
_FILLED = "num_output:uint32 bias_term:bool=true weight_filler:Filler bias_filler:Filler"

_BLOCKS = {
    "accuracy_param": "top_k:uint32=1 axis:int32=1 ignore_label:int32",
    "argmax_param": "out_max_val:bool top_k:uint32=1 axis:int32",
    "batch_norm_param": "use_global_stats:bool moving_average_fraction:double=0.999 eps:double=1e-5",
    "bias_param": "axis:int32=1 num_axes:int32=1 filler:Filler",
    "concat_param": "axis:int32=1 concat_dim:uint32=1",
    "contrastive_loss_param": "margin:double=1 legacy_version:bool",
    "convolution_param": f"""{_FILLED} kernel_size:uint32* stride:uint32* pad:uint32* dilation:uint32* {_SIDES}
        group:uint32=1 axis:int32=1 engine:Engine force_nd_im2col:bool""",
    "crop_param": "axis:int32=2 offset:uint32*",
    "data_param": f"""source:string batch_size:uint32 backend:Backend prefetch:uint32=4 rand_skip:uint32
        force_encoded_color:bool {_OLD_TRANSFORM}""",
    "dropout_param": "dropout_ratio:double=0.5",
    "eltwise_param": "operation:Operation coeff:double* stable_prod_grad:bool",
    "flatten_param": "axis:int32=1 end_axis:int32=-1",
    "image_data_param": f"""source:string root_folder:string batch_size:uint32=1 rand_skip:uint32 shuffle:bool
        new_height:uint32 new_width:uint32 is_color:bool=true {_OLD_TRANSFORM}""",
    "inner_product_param": f"{_FILLED} axis:int32=1 transpose:bool",
    "input_param": "shape:Shape*",
    "loss_param": "ignore_label:int32 normalization:Normalization normalize:bool",
    "lrn_param": "local_size:uint32=5 alpha:double=1 beta:double=0.75 k:double=1 norm_region:Region engine:Engine",
    "pooling_param": f"""pool:Pool kernel_size:uint32 stride:uint32=1 pad:uint32 {_SIDES} global_pooling:bool
        round_mode:Rounding engine:Engine""",
    "power_param": "power:double=1 scale:double=1 shift:double",
    "prelu_param": "filler:Filler channel_shared:bool",
    "relu_param": "negative_slope:double engine:Engine",
    "reshape_param": "shape:Shape axis:int32 num_axes:int32=-1",
    "scale_param": "axis:int32=1 num_axes:int32=1 filler:Filler bias_term:bool bias_filler:Filler",
    "sigmoid_param": "engine:Engine",
    "slice_param": "axis:int32=1 slice_dim:uint32=1 slice_point:uint32*",
    "softmax_param": "axis:int32=1 engine:Engine",
    "tanh_param": "engine:Engine",
    "threshold_param": "threshold:double",
    "transform_param": f"{_OLD_TRANSFORM} mean_value:double* force_color:bool force_gray:bool",
}
_BLOCKS |= {  # These are the settings of layer types that only forks have.
    "detection_output_param": """num_classes:uint32 share_location:bool=true background_label_id:int32 nms_param:Nms
        code_type:Coding variance_encoded_in_target:bool keep_top_k:int32=-1 confidence_threshold:double clip:bool
        save_output_param:SaveOutput visualize:bool visualize_threshold:double save_file:string""",
    "interp_param": "height:int32 width:int32 zoom_factor:int32=1 shrink_factor:int32=1 pad_beg:int32 pad_end:int32",
    "norm_param": "across_spatial:bool=true scale_filler:Filler channel_shared:bool=true eps:double=1e-10",
    "permute_param": "order:uint32*",
    "prior_box_param": """min_size:double* max_size:double* aspect_ratio:double* flip:bool=true clip:bool
        variance:double* img_size:uint32 img_h:uint32 img_w:uint32 step:double step_h:double step_w:double
        offset:double=0.5""",
    "shuffle_channel_param": "group:uint32=1",
    "upsample_param": """scale:uint32=2 scale_h:uint32 scale_w:uint32 pad_out_h:bool pad_out_w:bool upsample_h:uint32
        upsample_w:uint32""",
}
_FORK_FIELDS = {
    "batch_norm_param": "scale_bias:bool use_weight_bias:bool",
    "convolution_param": "hole:uint32=1 hole_h:uint32=1 hole_w:uint32=1 relu:bool",
    "data_param": "shuffle:bool",
    "dropout_param": "scale_train:bool=true sample_weights_test:bool",
    "image_data_param": "images_in_color:bool=true",
    "pooling_param": "ceil_mode:bool=true torch_pooling:bool",
    "transform_param": "crop_h:uint32 crop_w:uint32 bgr2rgb:bool",
}
_LAYER = "name:string bottom:string* top:string* loss_weight:double* include:Rule* exclude:Rule* " + " ".join(
    f"{block}:{block}" for block in _BLOCKS
)
_V1_TYPES = """NONE=0 ACCURACY=1 BNLL=2 CONCAT=3 CONVOLUTION=4 DATA=5 DROPOUT=6 EUCLIDEAN_LOSS=7 FLATTEN=8 HDF5_DATA=9
    HDF5_OUTPUT=10 IM2COL=11 IMAGE_DATA=12 INFOGAIN_LOSS=13 INNER_PRODUCT=14 LRN=15 MULTINOMIAL_LOGISTIC_LOSS=16
    POOLING=17 RELU=18 SIGMOID=19 SOFTMAX=20 SOFTMAX_LOSS=21 SPLIT=22 TANH=23 WINDOW_DATA=24 ELTWISE=25 POWER=26
    SIGMOID_CROSS_ENTROPY_LOSS=27 HINGE_LOSS=28 MEMORY_DATA=29 ARGMAX=30 THRESHOLD=31 DUMMY_DATA=32 SLICE=33 MVN=34
    ABSVAL=35 SILENCE=36 CONTRASTIVE_LOSS=37 EXP=38 DECONVOLUTION=39"""

SCHEMA = TextSchema(
    {
        **{block: f"{fields} {_FORK_FIELDS.get(block, '')}" for block, fields in _BLOCKS.items()},
        "Shape": "dim:int64*",
        "Filler": """type:string=constant value:double min:double max:double=1 mean:double std:double=1 sparse:int32=-1
            variance_norm:Fan""",
        "Nms": "nms_threshold:double=0.3 top_k:int32=-1 eta:double=1",
        "SaveOutput": """output_directory:string output_name_prefix:string output_format:string label_map_file:string
            name_size_file:string num_test_image:uint32""",
        "param": "name:string lr_mult:double=1 decay_mult:double=1 share_mode:Sharing",
        "Rule": "phase:Phase min_level:int32 max_level:int32 stage:string* not_stage:string*",
        "State": "phase:Phase level:int32 stage:string*",
        "layer": f"{_LAYER} type:string param:param* propagate_down:bool* phase:Phase",
        "layers": f"{_LAYER} type:Word param:string* blobs_lr:double* weight_decay:double*",
        "net": """name:string layer:layer* layers:layers* input:string* input_shape:Shape* input_dim:int32* state:State
            force_backward:bool debug_info:bool""",
        "solver": """net:string net_param:net train_net:string train_net_param:net test_net:string* test_net_param:net*
            train_state:State test_state:State* test_iter:int32* test_interval:int32 test_initialization:bool=true
            test_compute_loss:bool base_lr:double lr_policy:string gamma:double power:double stepsize:int32
            stepvalue:int32* max_iter:int32 iter_size:int32=1 type:string=SGD solver_type:SolverType momentum:double
            momentum2:double=0.999 rms_decay:double=0.99 delta:double=1e-8 weight_decay:double
            regularization_type:string=L2 clip_gradients:double=-1 display:int32 average_loss:int32=1 snapshot:int32
            snapshot_prefix:string snapshot_format:Format snapshot_after_train:bool=true snapshot_diff:bool
            random_seed:int64=-1 solver_mode:Mode device_id:int32 weights:string* debug_info:bool
            layer_wise_reduce:bool""",
    },
    {
        "Backend": "LEVELDB=0 LMDB=1",
        "Coding": "CORNER=1 CENTER_SIZE=2 CORNER_SIZE=3",
        "Engine": "DEFAULT=0 CAFFE=1 CUDNN=2 LIBDNN MKL2017 MKLDNN",
        "Fan": "FAN_IN=0 FAN_OUT=1 AVERAGE=2",
        "Format": "BINARYPROTO=1 HDF5=0",
        "Mode": "CPU=0 GPU=1",
        "Normalization": "FULL=0 VALID=1 BATCH_SIZE=2 NONE=3",
        "Operation": "SUM=1 PROD=0 MAX=2",
        "Phase": "TRAIN=0 TEST=1",
        "Pool": "MAX=0 AVE=1 STOCHASTIC=2",
        "Region": "ACROSS_CHANNELS=0 WITHIN_CHANNEL=1",
        "Rounding": "CEIL=0 FLOOR=1",
        "Sharing": "STRICT=0 PERMISSIVE=1",
        "SolverType": "SGD=0 NESTEROV=1 ADAGRAD=2 RMSPROP=3 ADADELTA=4 ADAM=5",
        "Word": _V1_TYPES,
    },
)
