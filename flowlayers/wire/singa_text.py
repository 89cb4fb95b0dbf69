"""SINGA's job.conf, with the fields of both dialects: release 0.1.0, and commit 134c891a before it."""

from flowlayers.wire.text import TextSchema

_DATA = "path:string batchsize:int32 random_skip:int32"

_BLOCKS = {
    "concate_conf": "concate_dim:int32",
    "convolution_conf": "num_filters:int32 kernel:int32 pad:int32 stride:int32=1 bias_term:bool=true",
    "dropout_conf": "dropout_ratio:double=0.5",
    "innerproduct_conf": "num_output:int32 transpose:bool bias_term:bool=true",
    "lmdbdata_conf": _DATA,
    "lrn_conf": "local_size:int32=5 alpha:double=1 beta:double=0.75 knorm:double=1 norm_region:Region",
    "mnist_conf": """norm_a:double=1 norm_b:double resize:int32 gamma:double beta:double alpha:double sigma:double
        kernel:int32 elastic_freq:int32""",
    "pooling_conf": "kernel:int32 pool:Pool pad:int32 stride:int32=1",
    "prefetch_conf": "sublayers:layer*",
    "rbm_conf": "hdim:int32 gaussian:bool",
    "rbmhid_conf": "hid_dim:int32 gaussian:bool",
    "relu_conf": "negative_slope:double",
    "rgbimage_conf": "scale:double=1 cropsize:int32 mirror:bool meanfile:string",
    "sharddata_conf": _DATA,
    "slice_conf": "slice_dim:int32",
    "softmaxloss_conf": "topk:int32=1 scale:double=1",
    "split_conf": "num_splits:int32=1",
    "tanh_conf": "outer_scale:double=1.7159047 inner_scale:double=0.66666667",
}
_RATES = {
    "step_conf": "gamma:double=1 change_freq:int32",
    "linear_conf": "change_freq:int32 final_lr:double",
    "exponential_conf": "change_freq:int32",
    "inverse_conf": "gamma:double=1 pow:double",
    "inverset_conf": "final_lr:double",
    "fixedstep_conf": "step:int32* step_lr:double*",
}

SCHEMA = TextSchema(
    {
        **_BLOCKS,
        **_RATES,
        "init": "type:Init value:double=1 mean:double std:double=1 low:double=-1 high:double=1",
        "param": "name:string lr_scale:double=1 wd_scale:double=1 share_from:string init:init",
        "layer": """name:string type:Word user_type:string srclayers:string* param:param* exclude:Phase*
            include:Phase* partition_dim:int32 datablob:string """
        + " ".join(f"{block}:{block}" for block in _BLOCKS),
        "neuralnet": "layer:layer* partition_dim:int32",
        "learning_rate": "type:Change base_lr:double=0.01 " + " ".join(f"{block}:{block}" for block in _RATES),
        "rmsprop_conf": "rho:double=0.99",
        "updater": """type:Updater momentum:double weight_decay:double delta:double=1e-8 learning_rate:learning_rate
            rmsprop_conf:rmsprop_conf""",
        "cd_conf": "cd_k:int32=1",
        "train_one_batch": "alg:Algorithm cd_conf:cd_conf",
        "cluster": """workspace:string nworker_groups:int32=1 nserver_groups:int32=1 nworkers_per_group:int32=1
            nservers_per_group:int32=1 nworkers_per_procs:int32=1 nservers_per_procs:int32=1 sync_freq:int32=1""",
        "job": """name:string train_steps:int32 disp_freq:int32 disp_after:int32 test_freq:int32 test_steps:int32
            test_after:int32 validate_freq:int32 validate_steps:int32 validate_after:int32 valid_freq:int32
            valid_steps:int32 valid_after:int32 checkpoint_freq:int32 checkpoint_after:int32 checkpoint_path:string*
            debug:bool train_one_batch:train_one_batch updater:updater cluster:cluster neuralnet:neuralnet""",
    },
    {
        "Algorithm": "kBP=1 kCD=2",
        "Change": "kFixed=0 kInverseT=1 kInverse=2 kExponential=3 kLinear=4 kStep=5 kFixedStep=6",
        "Init": "kConstant=0 kGaussian=1 kUniform=2 kGaussianSqrtFanIn=4 kUniformSqrtFanIn=5 kUniformSqrtFanInOut=6",
        "Phase": "kTrain kVal kValidation kTest",  # Their numbers are not known to agree between the dialects.
        "Pool": "MAX=0 AVG=1 AVE",
        "Region": "ACROSS_CHANNELS=0 WITHIN_CHANNEL=1",
        "Updater": "kSGD=1 kAdaGrad=2 kRMSProp=3 kNesterov=4",
        "Word": """kConvolution=1 kConcate=2 kShardData=3 kDropout=4 kInnerProduct=5 kLRN=6 kMnist=7 kPooling=8 kReLU=9
            kRGBImage=10 kSoftmaxLoss=11 kSlice=12 kSplit=13 kSTanh=14 kBridgeSrc=15 kBridgeDst=16 kLMDBData=17
            kLabel=18 kPrefetch=19 kRBMVis=23 kRBMHid=24 kEuclideanLoss=25 kSigmoid=26 kCConvolution=27 kCPooling=28""",
    },
)
