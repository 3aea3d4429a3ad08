"""Each entry of the judge's tables, in the real torch: it does what its table says, with a graph and without."""

import contextlib
import itertools
import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.judge.wishing import wish
from torchmemlint.edits.reading import operations

pytestmark = pytest.mark.filterwarnings("ignore")

INDEX = torch.tensor([[0, 1], [1, 0]])
OTHER = torch.tensor([[0.3, 0.6], [0.2, 0.9]])
ARGUMENTS = {
    (OTHER,): """equal allclose eq ne lt le gt ge add sub mul div true_divide maximum minimum matmul mm view_as
        reshape_as expand_as type_as add_ sub_ mul_ div_ copy_ mse_loss l1_loss smooth_l1_loss huber_loss kl_div
        cosine_similarity binary_cross_entropy binary_cross_entropy_with_logits cross_entropy""",
    (0,): "softmax log_softmax logsumexp cumsum unsqueeze",
    (1,): "pow roll split chunk topk kthvalue full_like fill_",
    (0.5,): "clamp clip clamp_min clamp_max quantile clamp_",
    ((2, 2),): "new_zeros new_ones new_empty repeat tile expand view reshape",
    ((2,), 1): "new_full",
    ((1, 0),): "flip permute",
    (0, 1): "transpose select",
    (0, 0, 1): "narrow",
    (0, INDEX): "gather",
    (0, INDEX[0]): "index_select",
    (INDEX[0],): "nll_loss",
    (INDEX > 0,): "masked_select",
    (INDEX > 0, 1.0): "masked_fill masked_fill_",
    (OTHER, 0.5): "lerp lerp_",
    (OTHER, OTHER): "addcmul_ addcdiv_",
    (torch.float64,): "to",
}
SPECIAL = {
    "item": lambda x: [x.sum().item()],
    "dot": lambda x: [x[0].dot(OTHER[0]), torch.dot(x[0], OTHER[0])],
    "bmm": lambda x: [x[None].bmm(OTHER[None]), torch.bmm(x[None], OTHER[None])],
    "where": lambda x: [x.where(INDEX > 0, OTHER), torch.where(INDEX > 0, x, OTHER)],
    "cuda": lambda x: [x.to("cuda" if torch.cuda.is_available() else "cpu")],
    **{
        name: lambda x, name=name: [getattr(torch, name)([x, OTHER])]
        for name in ("cat", "concat", "concatenate", "stack", "hstack", "vstack")
    },
}


def results(name, x, homes=(torch.Tensor, torch)):
    torch.manual_seed(0)
    if name in SPECIAL:
        return SPECIAL[name](x)
    arguments = next((given for given, names in ARGUMENTS.items() if name in names.split()), ())
    found = [getattr(home, name) for home in homes if hasattr(home, name)]
    # `torch.float` is a type and `torch.cpu` a module, and some of torch's in-place functions take other arguments.
    calls = [call for call in found if callable(call) and not isinstance(call, type)][: 1 if name[-1] == "_" else 2]
    assert calls
    return [call(x, *arguments) for call in calls]


def with_and_without(name, **options):
    """The attached operand, and pairs of results: from it and from a detached one."""
    attached = torch.tensor([[0.1, 0.7], [0.4, 0.5]], requires_grad=True) * 1
    detached = attached.detach().clone()
    return attached, list(zip(results(name, attached, **options), results(name, detached, **options), strict=True))


def shares(one, other):
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", sorted(operations.PLAIN))
def test_plain(name):
    for one, other in with_and_without(name)[1]:
        assert one == other
        assert isinstance(one, int | float | list | torch.Size)


@pytest.mark.parametrize("name", sorted(operations.CUTS | operations.CUTTING_VIEWS))
def test_cuts(name):
    attached, pairs = with_and_without(name)
    for one, other in pairs:
        assert not one.requires_grad
        assert name in operations.CUTTING_VIEWS or not shares(one, attached)
        assert "empty" in name or torch.equal(one, other)


@pytest.mark.parametrize("name", sorted(operations.COMPUTES) + [f"F.{name}" for name in sorted(operations.FUNCTIONAL)])
def test_computes(name):
    attached, pairs = with_and_without(name[2:], homes=[F]) if name.startswith("F.") else with_and_without(name)
    for one, other in pairs:
        assert_same(one, other)
        assert not shares(one, attached)


@pytest.mark.parametrize("name", sorted(operations.VIEWS | operations.CONVERSIONS | operations.WRITES))
def test_views_conversions_and_writes(name):
    attached, pairs = with_and_without(name)
    for one, other in pairs:
        assert isinstance(one, torch.Tensor)
        assert_same(one, other)
        assert name not in operations.WRITES or one is attached


@pytest.mark.parametrize("name", sorted(operations.SPLITS | operations.WITH_INDICES))
def test_several_results(name):
    for one, other in with_and_without(name)[1]:
        assert isinstance(one, tuple)
        assert_same(tuple(one), tuple(other))
        assert name in operations.SPLITS or not (one[1].requires_grad or one.indices.requires_grad)


@pytest.mark.parametrize("name", sorted(operations.EXTREMES))
def test_extremes(name):
    attached, pairs = with_and_without(name)
    for one, other in pairs:
        assert_same(one, other)
        assert not shares(one, attached)
    assert not getattr(attached, name)(0)[1].requires_grad


def test_attributes_and_factories():
    attached = torch.ones(2, 2, requires_grad=True) * 1
    for name in operations.PLAIN_ATTRIBUTES:
        assert getattr(attached, name) == getattr(attached.detach(), name), name
    for name in operations.VIEW_ATTRIBUTES:
        assert shares(getattr(attached, name), attached), name
    assert all(hasattr(torch.Tensor, name) for name in operations.GRAPH_ATTRIBUTES | operations.RESHAPES)
    assert all(callable(getattr(torch, name)) for name in operations.FACTORIES)
    assert not torch.tensor([attached.sum(), attached.mean()]).requires_grad
    assert all(issubclass(getattr(nn, name), nn.Module) for name in operations.LAYERS | operations.PAIR_LAYERS)


@pytest.mark.parametrize("name", sorted(operations.CRITERIA))
def test_criteria(name):
    attached = torch.tensor([[0.1, 0.7], [0.4, 0.5]], requires_grad=True) * 1
    target = INDEX[0] if name == "NLLLoss" else OTHER
    assert_same(getattr(nn, name)()(attached, target), getattr(nn, name)()(attached.detach(), target))


@pytest.mark.filterwarnings("ignore")
def test_no_member_that_gives_something_else_is_taken_for_a_tensor():
    """Every public attribute of a tensor, and every method that can be called with no argument."""
    program = "import torch\nout = torch.nn.Linear(2, 2)(torch.ones(2, 2))\nkept = [«out.{}»]\n"
    others = []
    for name in (name for name in dir(torch.Tensor) if not name.startswith("_")):
        try:
            found = getattr(torch.ones(2, 2, requires_grad=True) * 1, name)
            code, result = (f"{name}()", found()) if callable(found) else (name, found)
        except (TypeError, RuntimeError, AssertionError, ValueError, ImportError, BufferError):
            continue
        if not isinstance(result, torch.Tensor):
            others.append(code)
            assert wish("detach", program.format(code), is_tensor=True).verdict != "safe", code
    assert len(others) > 50


@pytest.mark.parametrize("name", sorted(operations.NUMERIC_FUNCTIONS))
def test_numeric_functions_hand_no_graph_back(name):
    attached = torch.ones(1, requires_grad=True) * 2
    functions = [getattr(home, name) for home in (math, numpy) if hasattr(home, name)]
    assert functions
    for function, given in itertools.product(functions, (attached, attached[0], [attached, attached])):
        with contextlib.suppress(TypeError, RuntimeError, ValueError):
            assert not getattr(function(given), "requires_grad", False)
