"""The operations that sparsify knows: what each does to memory, and which a file may name.

A name stands for the function of that name in every namespace, and for its in-place form.
A module that uses any other operation stays Python. Names may be added, but never taken away.
"""

import builtins
import keyword
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from sparsify.runtime import functions, memo, source_cache


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names(
    """add sub mul div truediv true_divide neg abs pow square sqrt rsqrt reciprocal exp log
    maximum minimum clamp clamp_min clamp_max clip relu relu6 hardtanh leaky_relu elu selu celu
    silu mish gelu hardswish hardsigmoid sigmoid tanh softplus fake_quantise"""
)
POOLING = _names("max_pool max_pool2d avg_pool2d adaptive_avg_pool2d")
JOINS = _names("cat concat concatenate")
# Each element of their result is one of their input's, or zero, so they can work on 8 bits.
MOVES = JOINS | _names(
    "max_pool interpolate pad pad_beyond interleave pixel_shuffle pixel_unshuffle channel_shuffle"
)
LAYER_OPERATIONS = _names(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear mm matmul addmm"
)
HOLD_LAYERS = LAYER_OPERATIONS | {"multi_head_attention_forward"}
# These return new memory, unless they are called in place.
FRESH = (
    ELEMENTWISE
    | POOLING
    | LAYER_OPERATIONS
    | _names(
        """bilinear bmm baddbmm batch_norm layer_norm group_norm instance_norm rms_norm
        local_response_norm normalize prelu glu softmax log_softmax softmin softsign logsigmoid
        log_sigmoid hardshrink softshrink tanhshrink threshold max_pool1d max_pool3d avg_pool1d
        avg_pool3d lp_pool2d max_pool2d_with_indices adaptive_avg_pool1d adaptive_avg_pool3d
        adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d interpolate grid_sample pad
        pixel_shuffle pixel_unshuffle channel_shuffle fold cat concat concatenate stack hstack
        vstack clone repeat tile roll flip gather index_select embedding sum mean prod amax amin
        max min argmax argmin var std var_mean std_mean norm logsumexp cumsum cumprod sort argsort
        topk all any floor ceil round trunc sign sin cos tan asin acos atan atan2 sinh cosh erf
        log1p log2 log10 expm1 floordiv floor_divide mod remainder fmod lerp addcmul addcdiv rsub
        eq ne lt le gt ge and_ or_ xor invert logical_and logical_or logical_not isnan isinf
        isfinite nan_to_num masked_fill fill zero copy tril triu cosine_similarity
        scaled_dot_product_attention multi_head_attention_forward zeros_like ones_like full_like
        new_zeros new_ones new_full new_empty empty_like multiply divide subtract negative
        absolute exp2 erfc erfinv asinh acosh atanh hypot frac fmax fmin logit logaddexp xlogy
        greater greater_equal less less_equal not_equal logical_xor bitwise_and bitwise_or
        bitwise_xor bitwise_not lshift rshift fliplr flipud rot90 take_along_dim aminmax nansum
        nanmean cummax cummin diff count_nonzero outer dot mv kron cross tensordot cdist trace
        diag diag_embed dstack column_stack pairwise_distance lp_pool1d lp_pool3d complex angle
        rrelu vector_norm fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn
        fftshift ifftshift interleave quantise dequantise nans_in with_nans
        fake_quantize_per_tensor_affine"""
    )
)
# Their result has the shape of their first input, like that of a unary elementwise operation.
KEEP_SHAPE = _names(
    """batch_norm layer_norm group_norm instance_norm rms_norm prelu softmax log_softmax dropout
    dropout1d dropout2d dropout3d contiguous clone detach to type_as float half bfloat16 double"""
)
DRAWS = _names(
    """rand randn rand_like randn_like randint randperm bernoulli multinomial rrelu dropout
    dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"""
)
# These read no element of their input.
SHAPE_QUERIES = _names("size dim numel nelement ndimension len")
IGNORE_VALUES = _names("new_zeros new_ones new_full zeros_like ones_like full_like")
VIEWS = _names(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t
    swapaxes movedim expand expand_as broadcast_to narrow select unfold chunk split
    split_with_sizes tensor_split unbind as_strided diagonal contiguous detach float half bfloat16
    double long int bool type_as to pos einsum getitem setitem getattr restore
    type byte short char moveaxis swapdims ravel view_as_real view_as_complex conj atleast_2d
    atleast_3d broadcast_tensors pad_beyond"""
)
_BOOKKEEPING = _names("assume is_channels_last reaches is_contiguous stride")
# These may wait for the device, draw random numbers or make tensors on the host.
_UNCAPTURABLE = _names(
    """where nonzero masked_select unique item tolist cpu repeat_interleave one_hot scatter
    scatter_add index_add max_unpool2d affine_grid meshgrid zeros ones full arange linspace eye
    rand randn rand_like randn_like dropout dropout1d dropout2d dropout3d lstm gru
    alpha_dropout feature_alpha_dropout rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell empty tensor as_tensor new_tensor randint randperm bernoulli multinomial
    median kthvalue quantile bincount bucketize searchsorted index_put index_copy index_fill
    masked_scatter scatter_reduce embedding_bag max_unpool1d max_unpool3d stft istft inv solve
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits recall remember blank on_host with_rows"""
)
# These draw random numbers if that argument is set, by name or by position.
_RANDOM_IF = {"scaled_dot_product_attention": ("dropout_p", 4), "rrelu": ("training", 3)}
_KNOWN = FRESH | SHAPE_QUERIES | VIEWS | _BOOKKEEPING | _UNCAPTURABLE
AUGMENTED = _names("iadd isub imul itruediv ifloordiv imod ipow iand ior ixor")
ATTRIBUTES = _names("shape ndim T mT data real imag values indices")

_NAMESPACES: dict[str, tuple[Any, frozenset[str]]] = {
    "torch": (torch, _KNOWN),
    "functional": (F, _KNOWN),
    "linalg": (torch.linalg, _KNOWN),
    "fft": (torch.fft, _KNOWN),
    "operator": (operator, _KNOWN | AUGMENTED),
    "math": (math, _names("ceil floor trunc sqrt")),
    "builtins": (builtins, _names("getattr len max min round")),
    "sparsify": (
        functions,
        _names(
            """assume is_channels_last reaches restore max_pool interleave pad_beyond quantise
            dequantise nans_in with_nans fake_quantise interpolate"""
        ),
    ),
    "memo": (memo, _names("recall blank on_host with_rows")),
    "source_cache": (source_cache, _names("remember")),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": function
    for prefix, (namespace, names) in _NAMESPACES.items()
    for stem in sorted(names)
    for name in (stem, f"{stem}_")
    if callable(function := vars(namespace).get(name))
}
METHODS = frozenset(
    name for stem in _KNOWN for name in (stem, f"{stem}_") if callable(getattr(Tensor, name, None))
)
FUNCTION_NAMES = {function: name for name, function in reversed(FUNCTIONS.items())}


def _spelling(node: fx.Node) -> str:
    if node.op == "call_method" and node.target in METHODS:
        return str(node.target)
    if node.op == "call_function" and callable(node.target):
        return FUNCTION_NAMES.get(node.target, "").partition(".")[2]
    return ""


def unlisted(node: fx.Node, has_python: bool) -> str | None:
    """What `node` uses that a saved graph may not, if anything."""
    name = _spelling(node)
    if node.op in ("call_function", "call_method") and not name:
        return repr(getattr(node.target, "__name__", node.target))
    return unlisted_arguments(name, node.args, node.kwargs, has_python)


def unlisted_arguments(name: str, args: Any, kwargs: Any, has_python: bool) -> str | None:
    """fx writes keywords and attribute names into generated code as they are."""
    for key in kwargs:
        # The builtins would call their `key`.
        if not _is_name(key) or (key == "key" and name in ("max", "min")):
            return f"the keyword {key!r}"
    if name == "getattr":
        field = args[1] if len(args) == 2 else None
        is_public = _is_name(field) and not str(field).startswith("_")
        if not (is_public and (has_python or field in ATTRIBUTES)):
            return f"the attribute {field!r}"
    if name == "type" and any(isinstance(arg, str) for arg in (*args, *kwargs.values())):
        return "a tensor type by name"  # torch would import it
    return None


def _is_name(name: Any) -> bool:
    is_name = isinstance(name, str) and name.isascii() and name.isidentifier()
    return is_name and not keyword.iskeyword(name) and not name.startswith("__")


def operation(node: fx.Node) -> str:
    """The listed name of what `node` does (`add` for `x += y` and `x.add_(y)`), or ""."""
    name = _spelling(node)
    if name in AUGMENTED:
        name = name[1:]
        return name if name in _KNOWN else f"{name}_"
    return name if name in _KNOWN else name.removesuffix("_")


def is_in_place(node: fx.Node) -> bool:
    """Whether `node` writes to its first argument, if that is a tensor."""
    name = _spelling(node) or getattr(node.target, "__name__", str(node.target))
    if node.op not in ("call_method", "call_function"):
        return False
    if name in AUGMENTED or name == "setitem" or node.kwargs.get("inplace"):
        return True
    return name.endswith("_") and not name.endswith("__") and name not in _KNOWN


def is_shape_query(node: fx.Node) -> bool:
    name = operation(node)
    return name in SHAPE_QUERIES or (name == "getattr" and node.args[1] in ("shape", "ndim"))


def may_be_captured(node: fx.Node) -> bool:
    """False if `node` could not be replayed from a CUDA graph, whatever its arguments."""
    name = operation(node)
    argument, position = _RANDOM_IF.get(name, ("dropout_p", len(node.args)))
    is_random = node.kwargs.get(argument) or any(node.args[position : position + 1])
    return bool(name) and name not in _UNCAPTURABLE and not is_random
