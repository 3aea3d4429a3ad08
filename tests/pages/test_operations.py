"""The table of torch operations, against the real torch. A name with no working example here fails."""

import inspect
import pkgutil

import numpy as np
import pytest
import torch
from torch import nn

from torchmemlint.flow.semantics import library, operations

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = (4, 4)
X, OTHER = object(), object()
MASK = torch.eye(4, dtype=torch.bool)
INDEX = torch.tensor([0, 1])


def each(names, *arguments):
    return dict.fromkeys(names.split(), arguments)


# Arguments after the first; X stands for the first again, and OTHER for another tensor with a graph.
ARGUMENTS = {
    **each("view reshape", (16,)),
    **each("expand broadcast_to", (2, 4, 4)),
    **each("view_as reshape_as expand_as type_as equal allclose", X),
    **each("unsqueeze softmax log_softmax cumsum logsumexp clamp clip clamp_min", 0),
    **each("transpose swapaxes swapdims movedim moveaxis select", 0, 1),
    **each("chunk split tensor_split topk kthvalue multinomial pow clamp_max roll", 2),
    **each("add sub subtract mul multiply div divide true_divide matmul mm maximum minimum cdist", OTHER),
    **each("eq ne gt ge lt le isclose logical_and logical_or", OTHER),
    **each("repeat tile new_zeros new_ones new_empty", (2, 2)),
    **each("greater greater_equal less less_equal not_equal logical_xor isin is_same_size is_set_to", OTHER),
    **each("atan2 dist fmod hypot inner kron logaddexp remainder xlogy", OTHER),
    **each("hsplit vsplit repeat_interleave randint_like", 2),
    **each("addcdiv addmm", OTHER, OTHER),
    **each("scatter scatter_add", 0, INDEX[None], OTHER),
    **each("index_add index_copy", 0, torch.arange(4), OTHER),
    **each("take take_along_dim", INDEX),
    "unfold": (0, 2, 1),
    "cumprod": (0,),
    "quantile": (0.5,),
    "index_fill": (0, INDEX, 0.0),
    "masked_scatter": (MASK, OTHER),
    "permute": ((1, 0),),
    "unflatten": (0, (2, 2)),
    "narrow": (0, 0, 1),
    "to": (torch.float32,),
    "flip": ((0,),),
    "lerp": (OTHER, OTHER),
    "addcmul": (OTHER, OTHER),
    "masked_fill": (MASK, 0.0),
    "masked_select": (MASK,),
    "gather": (0, INDEX[None]),
    "index_select": (0, INDEX),
    "bucketize": (torch.tensor([0.5]),),
    "full_like": (1.0,),
    "new_full": ((2, 2), 1.0),
    "new_tensor": (X,),
}
# Calls that do not take a floating-point matrix first.
CALLS = {
    **dict.fromkeys(["cat", "concat", "concatenate", "stack", "vstack", "hstack"], lambda f, x, y: f([x, y])),
    **dict.fromkeys(["zeros", "ones", "empty", "rand", "randn", "randperm", "eye"], lambda f, x, y: f(len(x))),
    **dict.fromkeys(["bincount", "one_hot"], lambda f, x, y: f(x.flatten().long())),
    **dict.fromkeys(
        [f"{kind}Tensor" for kind in ("", "Float", "Double", "Half", "Long", "Int", "Bool", "Byte")],
        lambda f, x, y: f([x[0, 0].long()]),
    ),
    "cross": lambda f, x, y: f(x[:, :3], y[:, :3], dim=1),
    "mv": lambda f, x, y: f(x, y[0]),
    "searchsorted": lambda f, x, y: f(x, y),
    "dot": lambda f, x, y: f(x[0], y[0]),
    "bmm": lambda f, x, y: f(x[None], y[None]),
    "einsum": lambda f, x, y: f("ij,jk", x, y),
    "where": lambda f, x, y: f(MASK, x, y) if f is torch.where else f(x, MASK, y),
    "full": lambda f, x, y: f(SHAPE, x.sum().item()),
    "randint": lambda f, x, y: f(2, SHAPE),
    "arange": lambda f, x, y: f(x.sum().item()),
    "linspace": lambda f, x, y: f(0, x.sum(), 4),
    "from_numpy": lambda f, x, y: f(x.numpy(force=True)),
    "numpy": lambda f, x, y: f(x.detach()),
    "item": lambda f, x, y: f(x.sum()),
}


def attached():
    # Addition saves nothing, so whatever a test sees saved belongs to the operation under test.
    return torch.rand(SHAPE, requires_grad=True) + 0.1


def spellings(name):
    """`torch.name` and `tensor.name`, where they are operations: `torch.float` and `torch.cpu` are not."""
    found = [
        getattr(owner, name, None) for owner in ([torch.linalg] if name == "matrix_rank" else [torch, torch.Tensor])
    ]
    return [function for function in found if callable(function)] or [getattr(nn.functional, name)]


def results(name):
    """(first operand, second operand, result, whether a tensor was saved) for each spelling."""
    for function in spellings(name):
        x, other, saved = attached(), attached(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            if name in CALLS:
                result = CALLS[name](function, x, other)
            else:
                rest = [x if a is X else other if a is OTHER else a for a in ARGUMENTS.get(name, ())]
                result = function(x, *rest)
        yield x, other, result, bool(saved)


def shares_storage(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def depends_on(result, operand):
    return result.requires_grad and torch.autograd.grad(result.sum(), operand, allow_unused=True)[0] is not None


def names(*tables):
    return pytest.mark.parametrize("name", sorted(set().union(*tables)))


def test_each_operation_is_in_one_table():
    graph = ["VIEWS", "SLICES", "SPLITS", "CONVERSIONS", "SUMS", "LIGHT", "SAVING", "RANKED"]
    no_graph = ["INTEGER", "PYTHON_RESULTS", "FACTORIES", "DETACHING"]
    listed = [name for table in graph + no_graph for name in getattr(operations, table)]
    assert sorted(listed) == sorted(operations.KNOWN)


@names(operations.VIEWS, operations.SLICES)
def test_views_keep_the_graph_and_share_storage(name):
    for x, _, result, _ in results(name):
        assert depends_on(result, x) and shares_storage(result, x)
        assert (result.numel() < x.numel()) == (name in operations.SLICES)


@names(operations.SPLITS)
def test_splits_give_several_views(name):
    for x, _, parts, _ in results(name):
        assert len(parts) > 1
        assert all(depends_on(part, x) and shares_storage(part, x) for part in parts)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda")) for name in sorted(operations.CONVERSIONS)]
)
def test_conversions_keep_the_graph_and_may_return_their_input(name):
    for function, (x, _, result, _) in zip(spellings(name), results(name), strict=True):
        assert depends_on(result, x)
        assert function(result, *[x if a is X else a for a in ARGUMENTS.get(name, ())]) is result


@names(operations.SUMS, operations.LIGHT, operations.SAVING)
def test_computations_keep_the_graph_and_copy(name):
    for x, other, result, saved in results(name):
        assert depends_on(result, x) and not shares_storage(result, x)
        assert saved == (name in operations.SAVING)
        if name in operations.SUMS:
            assert depends_on(result, other)


@names(operations.RANKED)
def test_ranking_gives_values_with_a_graph_and_indices_without(name):
    for function in spellings(name):
        x = attached()
        values, indices = function(x, *ARGUMENTS.get(name, ()), dim=1)
        assert depends_on(values, x) and not indices.requires_grad


@names(operations.REDUCTIONS - {"logsumexp"})
def test_reductions_give_one_value_when_given_no_dimension(name):
    for _, _, result, _ in results(name):
        assert result.shape == ()


@names(operations.INTEGER)
def test_integer_results_have_no_graph(name):
    for _, _, result, _ in results(name):
        # A histogram's counts have its input's type, and a backward pass through them raises.
        assert name == "histc" or not (result.is_floating_point() or result.requires_grad)


@names(operations.PYTHON_RESULTS)
def test_python_results_are_not_tensors(name):
    for _, _, result, _ in results(name):
        assert not isinstance(result, torch.Tensor)


@names(operations.FACTORIES)
def test_factories_give_new_tensors_without_a_graph(name):
    for _, _, result, _ in results(name):
        assert isinstance(result, torch.Tensor) and not result.requires_grad


@names(operations.DETACHING)
def test_detaching_cuts_the_graph_and_shares_storage(name):
    for x, _, result, _ in results(name):
        assert not result.requires_grad and shares_storage(result, x)


@names(operations.ONLY_ON_TENSORS, operations.TENSOR_ATTRIBUTES)
def test_tensor_evidence_is_not_shared_with_arrays_or_containers(name):
    import numpy

    assert hasattr(torch.Tensor, name)
    assert not any(hasattr(other, name) for other in (numpy.ndarray, list, dict, set, str, float))


@names(operations.MODULE_HOUSEKEEPING - {"cuda"})
def test_housekeeping_returns_the_module(name):
    module = nn.Linear(1, 1)
    arguments = [lambda child: None] if name == "apply" else []
    keywords = {"device": "cpu"} if name in ("to", "to_empty") else {}
    assert getattr(module, name)(*arguments, **keywords) is module


@names(operations.RECURRENT_LAYERS)
def test_recurrent_layers_return_pairs(name):
    x = torch.rand(SHAPE)
    result = nn.MultiheadAttention(4, 1)(x, x, x) if name == "MultiheadAttention" else getattr(nn, name)(4, 4)(x)
    assert isinstance(result, tuple) and len(result) == 2


def test_every_other_layer_of_torch_can_have_parameters():
    made_of_others = ("Module", "Parameter", "Container", "Sequential", "Transformer", "Linear")
    for name in nn.modules.__all__:
        if not name.startswith((*operations.FUNCTIONAL_LAYERS, *made_of_others)) and "Loss" not in name:
            bases = [base for base in getattr(nn, name).__mro__ if base not in nn.Module.__mro__]
            assert any("Parameter(" in inspect.getsource(base) for base in bases), name


@names(operations.FUNCTIONAL_LAYERS)
def test_functional_layers_have_no_parameters(name):
    classes = [getattr(nn, each) for each in dir(nn) if each.startswith(name)]
    assert classes
    for layer in classes:
        for arguments in [(), (2,), (1, (2, 2)), (2, 2), (4, 4, [2])]:
            try:
                module = layer(*arguments)
            except (TypeError, ValueError):
                continue
            assert not list(module.parameters()), layer
            break
        else:
            pytest.fail(f"no example builds {layer}")


@names(operations.SCALAR_LOSSES)
def test_losses_are_scalars_with_a_graph(name):
    x = attached()
    loss = getattr(nn.functional, name)(x.sigmoid(), torch.rand(SHAPE))
    assert loss.shape == () and depends_on(loss, x)


@names(operations.HOOK_KINDS)
def test_hooks_exist_where_their_kind_says(name):
    owners = [torch.Tensor] if operations.HOOK_KINDS[name] == "tensor" else [nn.Module, nn.modules.module]
    assert any(hasattr(owner, name) for owner in owners)


@names(operations.CACHE_RELEASES)
def test_cache_releases_exist(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_hook_has_grad_on_only_where_the_pass_creates_a_graph(create_graph):
    layer, modes = nn.Linear(2, 2), []
    layer.register_full_backward_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    layer.weight.register_hook(lambda _: modes.append(torch.is_grad_enabled()))
    layer(torch.ones(2, requires_grad=True)).sum().backward(create_graph=create_graph)
    assert modes == [create_graph] * 2


@pytest.mark.parametrize("name", sorted(library._INDEX_ARRAYS))
def test_indexing_by_a_numpy_array_copies(name):
    make = getattr(np, name, None) or getattr(np.random, name)
    whole = torch.ones(SHAPE)
    part = whole[make(2 if name == "arange" else [1, 0])]
    assert part.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr()
