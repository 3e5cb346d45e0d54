"""Every rule against eager PyTorch, on the samples that PyTorch tests itself with.

Each ATen call that a sample makes is repeated through its rule on the reference back end, which
compiles nothing, so that thousands are quick. The other files run whole graphs on the CPU's.
"""

import collections
import itertools
import operator
import random

import numpy as np
import pytest

import tarry as ty

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

SAMPLES = 25
DTYPES = ["float32", "bfloat16", "int64", "uint8", "bool"]
# Their elements are arbitrary.
UNDEFINED = {"aten::empty.memory_format", "aten::empty_strided", "aten::empty_permuted"}


def to_tarry(torch, x):
    from tarry.torch_backend.table import DTYPES

    plain = x.detach().resolve_neg()
    plain = plain.float() if x.dtype is torch.bfloat16 else plain
    return ty.asarray(plain.numpy()).astype(DTYPES[x.dtype])


def through_rule(torch, target, args, kwargs, expected):
    """Each result of the rule and whether it found a fault, or None if it declines the call."""
    from tarry.torch_backend import nodes

    graph, tensors = torch.fx.Graph(), {}

    def placeholder(x):
        node = graph.placeholder("x")
        node.meta["val"] = tensors[node] = x
        return node

    node = graph.call_function(
        target, *torch.utils._pytree.tree_map_only(torch.Tensor, placeholder, (args, kwargs))
    )
    node.meta["val"] = expected
    if nodes.obstacle(node) is not None:
        return None
    is_many = isinstance(expected, (tuple, list))
    places = [k for k, each in enumerate(expected) if each is not None] if is_many else []
    for place in places:
        graph.call_function(operator.getitem, (node, place))
    faults = []
    with ty.options(device="reference", promotion="torch"):
        made = nodes.lowered(node, {n: to_tarry(torch, x) for n, x in tensors.items()}, faults)
        assert not any(map(bool, faults))
        made = made if is_many else {0: made}
        return {k: None if x is None else np.array(x.numpy()) for k, x in made.items()}


def compare(torch, name, args, found, expected):
    expected = expected if isinstance(expected, (tuple, list)) else [expected]
    if name == "aten::topk":
        # PyTorch promises no order among equals, so the positions need only hold the values.
        axis, places = args[2] if len(args) > 2 else -1, torch.from_numpy(found.pop(1))
        assert torch.equal(args[0].gather(axis, places), expected[0])
    if name == "aten::native_layer_norm" and args[1] == [1]:
        # One element is its own mean. PyTorch's kernel returns its rounding error instead of 0.
        zeros = torch.zeros_like(args[0])
        expected = [zeros if args[3] is None else zeros + args[3], *expected[1:]]
    if name == "aten::convolution" and args[0].dtype is torch.bfloat16:
        # On processors without bfloat16 instructions, PyTorch rounds the partial sums too.
        wide = [each.double() if torch.is_tensor(each) else each for each in args]
        expected = [torch.convolution(*wide).bfloat16()]
    for place, result in found.items():
        wanted = expected[place]
        if wanted is None or name in UNDEFINED:
            continue
        assert str(result.dtype) == str(wanted.dtype).removeprefix("torch.")
        if wanted.is_floating_point():
            tolerance = max(2e-5, 2 * torch.finfo(wanted.dtype).eps)
            wanted = wanted.detach().double().numpy()
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(
                result.astype(np.float64),
                wanted,
                tolerance,
                tolerance * min(scale, 100),
                strict=True,
            )
        else:
            np.testing.assert_array_equal(result, wanted.numpy(), strict=True)


def calls_of(torch, info, sample):
    """The ATen calls that have a rule, with their results, forwards and then backwards."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from tarry.torch_backend.table import RULES

    calls, tree = [], torch.utils._pytree

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, target, types, args=(), kwargs=None):
            result = target(*args, **(kwargs or {}))
            if target.name() in RULES:
                frozen = tree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}, result))
                calls.append((target, *frozen))
            return result

    with Recorder():
        results = info(sample.input, *sample.args, **sample.kwargs)
        for each in tree.tree_leaves(results):
            if getattr(each, "requires_grad", False):
                each.backward(torch.rand(each.shape).to(each.dtype), retain_graph=True)
    return calls


def chosen(torch):
    from torch.testing._internal.common_methods_invocations import op_db

    from tarry.torch_backend.table import RULES

    names = {name.partition("::")[2].partition(".")[0].strip("_") for name in RULES}
    layers = ("conv", "max_pool", "avg_pool", "adaptive_avg", "pad", "scaled_dot", "linear")
    layers += ("layer_norm", "group_norm", "batch_norm")
    names |= {"to", "split", "linalg.vector_norm", "getitem", "__getitem__", "fill", "matmul"}
    for info in op_db:
        name = info.name.removeprefix("nn.functional.")
        if name in names or (name != info.name and name.startswith(layers)):
            yield info


def check(torch, dtype, limit):
    """How many calls of each rule agreed, and what went wrong with the others."""
    agreed, failures = collections.Counter(), []
    for info in chosen(torch):
        if dtype not in info.supported_dtypes("cpu"):
            continue
        has_gradients = dtype is torch.float32 and "nn.functional" in info.name
        torch.manual_seed(0)
        samples = info.sample_inputs("cpu", dtype, requires_grad=has_gradients, set_seed=False)
        samples = list(itertools.islice(samples, 25 * limit))
        seen = set()
        for sample in random.Random(0).sample(samples, min(limit, len(samples))):
            for target, args, kwargs, expected in calls_of(torch, info, sample):
                name = target.name()
                shown = torch.utils._pytree.tree_map_only(
                    torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs)
                )
                if (call := f"{name}{shown}") in seen:
                    continue
                seen.add(call)
                try:
                    if (found := through_rule(torch, target, args, kwargs, expected)) is not None:
                        compare(torch, name, args, found, expected)
                        agreed[name] += 1
                except Exception as error:
                    failures.append(f"{info.name}: {call}: {' '.join(str(error).split())[:300]}")
    return agreed, failures


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_rules_agree_with_pytorch(torch, dtype):
    agreed, failures = check(torch, getattr(torch, dtype), SAMPLES)
    assert not failures, "\n".join(failures)
    assert len(agreed) >= 80
