"""What torch's operations do to a graph and to storage, as data. A name covers `torch.name` and `tensor.name`."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names(
    "view view_as reshape reshape_as squeeze unsqueeze transpose permute t flatten unflatten expand expand_as "
    "movedim moveaxis swapaxes swapdims adjoint ravel broadcast_to unfold"
)
"""Keep the graph and share all of the storage."""
RESHAPING = _names("reshape reshape_as flatten ravel contiguous")
"""Copy a slice that has gaps in it."""
REARRANGING = _names("view reshape flatten transpose permute movedim moveaxis swapaxes rearrange")
"""Can turn the scores of a batch of sequences into what a loss takes."""
SLICES = _names("narrow select diagonal")
"""Keep the graph and show a part of the storage."""
SPLITS = _names("chunk split unbind tensor_split hsplit vsplit")
"""Return several views."""
RESIZING = _names("interpolate upsample")
"""Keep the graph. Their other arguments are sizes and options."""
CONVERSIONS = _names("to cpu cuda float half double bfloat16 type_as contiguous as_tensor")
"""Keep the graph, and return the tensor itself when there is nothing to convert."""
CASTS = _names("half double bfloat16")
"""The conversions that copy a tensor of the usual type."""
SUMS = _names("add sub subtract cat concat concatenate stack vstack hstack")
"""Keep the graph of every operand and save no tensor."""
LIGHT = _names(
    "clone neg negative sum mean repeat tile flip fliplr flipud roll rot90 cumsum tril triu diag trace diag_embed "
    "repeat_interleave diff round floor ceil trunc sign"
)
"""Keep the graph, copy, and save no tensor."""
SAVING = _names(
    "mul multiply div divide true_divide pow square sqrt rsqrt exp log log2 log10 log1p abs reciprocal sin cos tanh "
    "sigmoid relu softmax log_softmax clamp clip clamp_min clamp_max matmul mm bmm einsum dot lerp where masked_fill "
    "masked_select gather index_select maximum minimum norm var std prod logsumexp amax amin addcmul cdist "
    "absolute acos acosh asin asinh atan atan2 atanh cosh sinh tan erf erfc erfinv exp2 expm1 lgamma digamma logit "
    "addcdiv addmm inner mv kron cross det logdet inverse pinverse cumprod dist hypot xlogy logaddexp fmod "
    "remainder nan_to_num nanmean nansum quantile scatter scatter_add index_add "
    "index_copy index_fill masked_scatter take take_along_dim"
)
"""Keep the graph, copy, and may save a tensor for backward."""
RANKED = _names("max min median topk sort kthvalue mode nanmedian cummax cummin")
"""Return values with a graph and indices without; the first three return one value when given no dimension."""
PAIRS = _names("std_mean var_mean aminmax")
"""Return two tensors, both with a graph."""
REDUCTIONS = _names(
    "sum mean norm var std prod logsumexp amax amin max min median nanmedian nanmean nansum "
    "argmax argmin all any count_nonzero"
)
INTEGER = _names(
    "argmax argmin argsort nonzero multinomial count_nonzero all any eq ne gt ge lt le isnan isinf isfinite isclose "
    "logical_and logical_or logical_not long int short byte bool bincount bucketize one_hot "
    "argwhere char greater greater_equal less less_equal not_equal histc isneginf isposinf isreal logical_xor "
    "signbit isin searchsorted matrix_rank"
)
"""Give integers or booleans, which have no graph."""
PYTHON_RESULTS = _names(
    "item tolist numpy size dim ndimension numel nelement element_size data_ptr stride is_contiguous get_device "
    "is_floating_point equal allclose is_complex is_conj is_inference is_neg is_pinned is_same_size is_set_to "
    "is_shared is_signed dim_order dense_dim sparse_dim storage storage_offset storage_type untyped_storage __len__"
)
"""Give something that is not a tensor."""
FACTORIES = _names(
    "tensor zeros ones empty full rand randn randint randperm arange linspace eye from_numpy zeros_like ones_like "
    "empty_like full_like rand_like randn_like new_zeros new_ones new_empty new_full new_tensor Tensor FloatTensor "
    "DoubleTensor HalfTensor LongTensor IntTensor BoolTensor ByteTensor new randint_like"
)
"""Give a new tensor with no graph, whatever their arguments."""
DETACHING = _names("detach")
"""Cut the graph and share the storage."""

KEEPS_GRAPH = VIEWS | SLICES | SPLITS | CONVERSIONS | SUMS | LIGHT | SAVING | RANKED
KNOWN = KEEPS_GRAPH | INTEGER | PYTHON_RESULTS | FACTORIES | DETACHING

IN_PLACE_ONLY = _names("copy fill zero requires_grad index_add index_copy scatter scatter_add")
"""Written with a final `_`, like the in-place forms of the operations above."""
ONLY_ON_TENSORS = _names(
    "detach detach_ backward unsqueeze numel nelement data_ptr view_as expand_as type_as masked_fill copy_ zero_ "
    "index_select log_softmax retain_grad untyped_storage element_size contiguous"
)
"""Calling one of these shows that the receiver is a tensor."""
TENSOR_ATTRIBUTES = _names("grad grad_fn requires_grad is_cuda is_leaf")
PLAIN_ATTRIBUTES = _names(
    "shape dtype device ndim requires_grad retains_grad is_cuda is_cpu is_meta is_leaf is_sparse is_quantized "
    "is_nested is_ipu is_maia is_mkldnn is_mps is_mtia is_sparse_csr is_vulkan is_xla is_xpu itemsize nbytes layout "
    "name output_nr volatile training"
)
LOSSES_OF_SCORES = _names(
    "cross_entropy nll_loss binary_cross_entropy_with_logits CrossEntropyLoss NLLLoss BCEWithLogitsLoss"
)
"""Their first argument comes from a model. Either argument of a distance may be plain data."""
GRAD_OFF = ("no_grad", "inference_mode")
OUTPUT_ATTRIBUTES = _names("loss logits last_hidden_state pooler_output hidden_states sample")
"""Fields of a model's output that hold what it computed."""
INTEGER_TYPES = _names(
    "long int short int64 int32 int16 int8 uint8 bool LongTensor IntTensor ShortTensor ByteTensor BoolTensor"
)

PRODUCTS = _names("matmul mm bmm mv addmm einsum linear embedding conv1d conv2d conv3d")
"""With a tensor that requires grad as an operand, one of these is a model's forward pass."""

MODULE_EVIDENCE = _names("parameters named_parameters named_modules named_children eval train forward")
"""Calling one of these shows that the receiver is a model."""
MODULE_HOUSEKEEPING = _names(
    "to cuda cpu half float double bfloat16 train eval requires_grad_ apply share_memory to_empty"
)
"""Methods that return the model itself."""
MODULE_METHODS = (
    MODULE_EVIDENCE - {"forward"}
    | MODULE_HOUSEKEEPING
    | _names(
        "modules children buffers named_buffers state_dict load_state_dict zero_grad get_submodule register_buffer "
        "register_parameter add_module save_pretrained log log_dict"
    )
)
"""Those that run no forward pass."""
WITHOUT_GRAD_METHODS = _names("generate transcribe save_pretrained save load")
"""Methods of libraries' models that turn grad off themselves, or compute nothing."""
ENCODING_METHODS = _names("encode_image encode_text get_image_features get_text_features forward_features")
"""Methods that only libraries' models have, and that leave grad as it is."""
RECURRENT_LAYERS = _names("LSTM GRU RNN LSTMCell MultiheadAttention")
FUNCTIONAL_LAYERS = (
    *("ReLU", "LeakyReLU", "GELU", "SiLU", "ELU", "Tanh", "Sigmoid", "Softmax", "LogSoftmax", "Softplus", "Dropout"),
    *("Flatten", "Unflatten", "Identity", "Upsample", "MaxPool", "AvgPool", "Cosine", "Pairwise", "Unfold"),
    *("AdaptiveAvgPool", "AdaptiveMaxPool", "FractionalMaxPool", "LPPool", "MaxUnpool", "Fold", "Upsampling", "Pixel"),
    *("CircularPad", "ConstantPad", "ReflectionPad", "ReplicationPad", "ZeroPad", "ChannelShuffle", "AlphaDropout"),
    *("FeatureAlphaDropout", "CELU", "SELU", "GLU", "Mish", "RReLU", "Hard", "LogSigmoid", "Softmin", "Softshrink"),
    *("Softsign", "Threshold", "LocalResponseNorm", "CrossMapLRN"),
)
"""Prefixes of the `torch.nn` classes that have no parameters."""
SCALAR_LOSSES = _names("cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div")
"""Beside every function whose name ends in `_loss`."""

HOOK_KINDS = {
    "register_forward_hook": "forward",
    "register_module_forward_hook": "forward",
    "register_forward_pre_hook": "pre-forward",
    "register_backward_hook": "backward",
    "register_full_backward_hook": "backward",
    "register_full_backward_pre_hook": "backward",
    "register_hook": "tensor",
    "register_post_accumulate_grad_hook": "tensor",
}
MODEL_WRAPPERS = _names("compile DataParallel DistributedDataParallel FullyShardedDataParallel script fully_shard")
"""Return something that behaves as their first argument."""
MODEL_SOURCES = (
    "torchvision.models.",
    "timm.create_model",
    "peft.get_peft_model",
    "torch.jit.load",
    "torch.hub.load",
    "torch.optim.swa_utils.AveragedModel",
)
MODEL_RUNNERS = {
    "monai.inferers.sliding_window_inference": ((3, "predictor"), (0, "inputs")),
    "monai.inferers.utils.sliding_window_inference": ((3, "predictor"), (0, "inputs")),
    "torchdiffeq.odeint": ((0, "func"), (2, "t"), (1, "y0")),
    "torch.nn.parallel.data_parallel": ((0, "module"), (1, "inputs")),
}
"""Where each takes the model, and then its inputs. They leave grad as it is."""
INFERERS = _names("monai.inferers.SlidingWindowInferer monai.inferers.SimpleInferer monai.inferers.SliceInferer")
"""Their objects are called with an input and a model, and leave grad as it is."""
GRAPH_KEEPING_CALLS = _names(
    "horovod.torch.allreduce einops.rearrange einops.reduce einops.repeat torch.cuda.comm.gather torch.jit.annotate"
)
LOOP_WRAPPERS = _names("tqdm track progress_bar iter aiter reversed islice cycle")
"""Yield what their first argument yields."""
LOOK_ALIKE_PACKAGES = _names("paddle mindspore mxnet chainer mlx jittor oneflow megengine")
"""Their models have torch's methods, such as `eval` and `parameters`."""
OTHER_ARRAY_PACKAGES = LOOK_ALIKE_PACKAGES | _names(
    "numpy sklearn keras tensorflow jax flax xgboost lightgbm catboost onnxruntime"
)
"""A file that has these and no torch near it is no PyTorch code, whatever its methods are called."""
TENSOR_FREE_PACKAGES = OTHER_ARRAY_PACKAGES | _names(
    "scipy pandas matplotlib seaborn cv2 PIL skimage yaml tqdm wandb loguru h5py"
)
"""These neither backpropagate nor return tensors."""
TORCH_PACKAGES = _names(
    "torch torchvision torchaudio torchmetrics torch_geometric transformers diffusers peft trl timm accelerate "
    "lightning pytorch_lightning ignite deepspeed safetensors clip open_clip"
)
TRANSFORMS = ("torchvision.transforms.", "torchaudio.transforms.", "pytorch_msssim.")
"""These classes have no parameters."""
TOKENIZER_OPTIONS = _names("return_tensors add_special_tokens")
"""What is called with one of these is a tokenizer or a processor, wherever it came from, and no model."""
CONSUMING_PACKAGES = _names("torchvision torchaudio")
"""A function of theirs that is called for its effect only saves or shows its arguments."""
CACHE_RELEASES = {
    "torch.cuda.empty_cache": "empty_cache",
    "torch.cuda.memory.empty_cache": "empty_cache",
    "torch.accelerator.empty_cache": "empty_cache",
    "torch.mps.empty_cache": "empty_cache",
    "torch.xpu.empty_cache": "empty_cache",
    "gc.collect": "gc.collect",
}


PROCESS_WIDE = (*CACHE_RELEASES, "matplotlib.pyplot.", "torch.profiler.", "itertools.cycle")
"""These change or keep something whatever they are given."""


def names_an_output(key: str) -> bool:
    """Of an entry in the dict that a model returns."""
    parts = (
        "loss",
        "logit",
        "pred",
        "out",
        "feat",
        "emb",
        "hidden",
        "score",
        "prob",
        "recon",
        "latent",
        "rgb",
        "state",
    )
    return key in OUTPUT_ATTRIBUTES or any(part in key.lower() for part in parts)
