"""The uses of a tensor that are known to be blind to its graph. The tests run each entry in the real torch.

Anything that is not here is an escape, so a missing entry costs a safe fix and never a wrong one.
"""

from __future__ import annotations


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each of these is both a method and a function of `torch`, or one of the two.
PLAIN = _words("""item tolist size dim numel nelement ndimension element_size is_floating_point is_contiguous
    is_tensor equal allclose""")
"""They give a Python value."""
CUTS = _words("""argmax argmin argsort eq ne lt le gt ge isnan isinf isfinite any all nonzero count_nonzero
    zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty""")
"""They give a new tensor without a graph."""
CUTTING_VIEWS = _words("detach long int bool")
"""They give a tensor without a graph, which may share the storage."""
COMPUTES = _words("""abs add sub mul div true_divide neg pow square sqrt rsqrt exp expm1 log log2 log10 log1p sin cos
    tanh sigmoid relu softmax log_softmax logsumexp clamp clip clamp_min clamp_max round floor ceil sign reciprocal
    sum nansum mean nanmean prod std var norm amax amin cumsum quantile maximum minimum where lerp matmul mm bmm dot
    clone repeat tile flip roll gather index_select masked_select masked_fill nan_to_num cat concat concatenate stack
    hstack vstack""")
"""They give a new tensor, which has a graph if an operand has."""
VIEWS = _words("""view view_as reshape reshape_as flatten squeeze unsqueeze transpose permute t expand expand_as narrow
    select contiguous""")
CONVERSIONS = _words("to cpu cuda float double half bfloat16 type_as")
"""They give the tensor itself if there is nothing to convert."""
SPLITS = _words("split chunk unbind")
"""They give a tuple of views."""
WITH_INDICES = _words("topk sort kthvalue")
EXTREMES = _words("max min median")
"""They give one tensor or, along a dimension, values and indices."""
WRITES = _words("add_ sub_ mul_ div_ copy_ lerp_ addcmul_ addcdiv_ clamp_ zero_ fill_ masked_fill_")
"""They change the values in place, and give the tensor itself."""
RESHAPES = _words("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ as_strided_ set_")
"""They change a tensor in a way that a detached copy does not follow."""

FUNCTIONAL = _words("""relu gelu silu leaky_relu sigmoid tanh softplus softmax log_softmax normalize cosine_similarity
    mse_loss l1_loss smooth_l1_loss huber_loss cross_entropy nll_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits""")
"""The functions of `torch.nn.functional` that are like those in COMPUTES."""
FACTORIES = _words("tensor zeros ones full empty rand randn randint randperm arange linspace eye")
"""Even `torch.tensor(losses)` copies only the values."""

WRAPPERS = _words("as_tensor Tensor FloatTensor")
"""They copy the values of a list, and share a tensor with its graph."""

PLAIN_ATTRIBUTES = _words("shape dtype device ndim is_cuda nbytes itemsize layout is_sparse")
VIEW_ATTRIBUTES = _words("T mT real")
GRAPH_ATTRIBUTES = _words("""backward grad grad_fn requires_grad is_leaf retain_grad retains_grad register_hook
    requires_grad_ output_nr""")
"""They give something else, or raise, once the graph is cut."""

LAYERS = _words("""Linear Bilinear Embedding Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d
    BatchNorm1d BatchNorm2d BatchNorm3d LayerNorm GroupNorm InstanceNorm2d ReLU LeakyReLU GELU SiLU ELU Tanh Sigmoid
    Softplus Softmax LogSoftmax Dropout Dropout2d Flatten Identity Upsample MaxPool1d MaxPool2d AvgPool1d AvgPool2d
    AdaptiveAvgPool1d AdaptiveAvgPool2d RNNCell GRUCell TransformerEncoderLayer TransformerEncoder""")
"""The classes of `torch.nn` that give one tensor. Some choose their kernel by whether an input has a graph."""
CRITERIA = _words("MSELoss L1Loss SmoothL1Loss HuberLoss CrossEntropyLoss NLLLoss KLDivLoss BCELoss BCEWithLogitsLoss")
PAIR_LAYERS = _words("RNN GRU LSTM LSTMCell MultiheadAttention")

MODULE_ITSELF = _words("to cpu cuda float double half bfloat16 train eval requires_grad_ share_memory")
MODULE_PLAIN = _words("zero_grad load_state_dict __init__")

BLIND_BUILTINS = _words("print len str repr format float int bool round isinstance hasattr range any all open")
REPORTING_PACKAGES = _words("matplotlib seaborn logging wandb mlflow tensorboardX time")
"""They turn a tensor into numbers or text."""
NUMERIC_PACKAGES = _words("math numpy sklearn scipy")
NUMERIC_FUNCTIONS = _words("""isnan isinf isfinite exp log log2 log10 sqrt floor ceil array asarray stack concatenate
    average median percentile argmin argmax savetxt mean std var sum min max""")
"""Those of their functions that never hand a tensor back, as `math.prod` and `numpy.squeeze` do."""
REPORTING_FUNCTIONS = _words("""torch.save json.dump json.dumps pickle.dump pprint.pprint torchvision.utils.save_image
    torch.utils.tensorboard.SummaryWriter torch.manual_seed torch.device csv.writer csv.DictWriter
    torch.optim.lr_scheduler.ReduceLROnPlateau""")
REPORTING_METHODS = _words("""format add_scalar add_scalars add_histogram add_image add_images set_postfix
    set_postfix_str set_description info debug warning""")
"""Those of strings, TensorBoard, tqdm and `logging`, which are known by name when the object is not."""
STORING_METHODS = _words("append appendleft extend insert add update setdefault put put_nowait push")
FORWARD_HOOKS = _words("register_forward_hook register_forward_pre_hook")
DIFFERENTIATING = ("torch.autograd.", "torch.func.", "functorch.")
BACKWARD_METHODS = _words("backward manual_backward scale_loss")
RETURNS_A_LOSS = _words("training_step compute_loss")
"""A framework backpropagates what they return."""
REFLECTION = _words("builtins.locals builtins.globals builtins.eval builtins.exec sys._getframe inspect.currentframe")
