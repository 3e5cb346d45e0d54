"""What crosses between PyTorch and Tarry: weights, layouts, aliases, sizes and gradients."""

import copy
import gc
import subprocess
import sys
import warnings
import weakref

import pytest

import tarry as ty

pytestmark = pytest.mark.peers


def small_network(torch):
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, 5))


def test_importing_tarry_does_not_import_torch():
    code = "import sys, tarry, tarry.nn; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_weights_never_go_stale(torch, compiled):
    model, x = small_network(torch).eval(), torch.randn(2, 3, 8, 8)
    fast, first = compiled(model), model[0]
    changes = [
        lambda: None,
        lambda: first.weight.mul_(2),
        # These two leave no trace in the version counter.
        lambda: first.weight.data.add_(1),
        lambda: first.weight.detach().numpy().fill(0.25),
        lambda: setattr(first.weight, "data", torch.randn(8, 3, 3, 3)),
        lambda: model.load_state_dict(small_network(torch).state_dict()),
        lambda: model.load_state_dict(small_network(torch).state_dict(), assign=True),
        lambda: model[1].running_var.add_(3),
    ]
    before = ty.metrics()
    with torch.no_grad():
        for change in changes:
            change()
            torch.testing.assert_close(fast(x), model(x))
    assert (ty.metrics() - before).traces == 1


@pytest.mark.parametrize("offset", [0, 3])
def test_weights_are_neither_copied_nor_kept(torch, compiled, offset):
    # transformers maps a file's weights in place, and those of GPT-2 start at an odd address.
    weight = torch.frombuffer(bytearray(offset + (1 << 20)), dtype=torch.float32, offset=offset)
    weight, x = weight.view(512, 512).uniform_(), torch.rand(1, 512)
    before = ty.metrics()
    torch.testing.assert_close(compiled(lambda x, w: x @ w.T)(x, weight), x @ weight.T)
    assert (ty.metrics() - before).bytes_allocated < weight.nbytes / 16
    held = weakref.ref(weight.untyped_storage())
    del weight
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_far_larger_than_the_image_are_convolved_in_place(torch, agrees, dtype):
    def function(x, weight, bias):
        plane = torch.conv2d(x, weight, bias, stride=(2, 3), padding=(1, 2), dilation=(1, 2))
        return plane, torch.conv1d(x[:, :, 0], weight.flatten(2), padding=2)

    # Small whole numbers, whose sums are exact in any order.
    shapes = (2, 128, 4, 5), (2048, 128, 3, 2), (2048,)
    inputs = [torch.randint(-1, 2, shape).to(getattr(torch, dtype)) for shape in shapes]
    before, threads = ty.metrics(), torch.get_num_threads()
    torch.set_num_threads(1)  # Each has scratch memory.
    try:
        agrees(function, *inputs, atol=0, rtol=0)
    finally:
        torch.set_num_threads(threads)
    assert (ty.metrics() - before).bytes_allocated < inputs[1].nbytes


def test_a_result_is_not_overwritten_by_the_next_call(torch, compiled):
    fast, x = compiled(lambda x: x + 1), torch.zeros(100_000)
    results = [fast(x + step) for step in range(4)]
    assert [each[-1].item() for each in results] == [1, 2, 3, 4]


def test_inputs_of_any_layout(torch, agrees):
    x = torch.randn(4, 6, 2)
    inputs = [x.permute(2, 0, 1), x[1:, ::2], x[0, 0].expand(3, 2), x[1, 2, 1], x[:0]]
    inputs += [x.unfold(1, 3, 1), x.half(), x.bfloat16().mT, x > 0]
    agrees(lambda *xs: [each * 2 for each in xs], *inputs)


def test_unaligned_and_lazily_negated_inputs(torch, compiled):
    memory = bytearray(17)
    unaligned = torch.frombuffer(memory, dtype=torch.float32, offset=1)
    negated = torch.tensor([1 + 2j, 3 + 4j, 5j, 6j]).conj().imag
    fast = compiled(lambda a, b: a + b)
    for value in (1.0, 2.0):
        unaligned.copy_(torch.full((4,), value))
        assert fast(unaligned, negated).tolist() == [value - k for k in (2, 4, 5, 6)]


def test_results_have_pytorchs_strides(torch, agrees):
    def function(x, w):
        last = x.contiguous(memory_format=torch.channels_last)
        convolved = [torch.conv2d(each, w) for each in (x, last)]
        pooled = torch.nn.functional.adaptive_avg_pool2d(last, 1)
        return *convolved, pooled, x.mT + 1, (x + 1)[:, 1:, ::2], x.sum(0).expand(3, -1, -1, -1)

    agrees(function, torch.randn(2, 3, 5, 4), torch.randn(6, 3, 2, 2))


def test_results_alias_what_they_would(torch, compiled):
    def function(x):
        y = x + 1
        return x[1:], x.clone(), y, y.view(2, 2).T, y.clone(), x + 1

    x = torch.zeros(4)
    tail, *others = compiled(function)(x)
    tail += 5
    others[1] += 1
    assert x.tolist() == [0, 5, 5, 5]
    assert [each.sum().item() for each in others] == [0, 8, 8, 4, 4]


def test_mutated_inputs(torch, agrees):
    def function(x, cache, places):
        old = x * 1
        x[1:] += x[:-1].clone()
        x.mul_(2)
        cache.index_copy_(0, places, x[:2])
        cache.diagonal().zero_()
        return old, cache.sum()

    agrees(function, torch.randn(3, 8)[:, ::2], torch.randn(5, 4), torch.tensor([3, 1]))


def test_a_write_is_seen_through_another_argument(torch, compiled):
    def function(a, b):
        a += 1
        return b * 2

    x = torch.arange(6.0)
    warnings.filterwarnings("ignore", "Tarry lacks aten.as_strided_scatter")
    assert compiled(function)(x[:4], x[2:]).tolist() == [6, 8, 8, 10]
    assert x.tolist() == [1, 2, 3, 4, 4, 5]


@pytest.mark.parametrize("starts", [(None, 2), (2, None), (2, 1), (4, 3)])
def test_written_arguments_may_overlap_differently_in_a_later_call(torch, compiled, starts):
    def function(a, b):
        a *= 2
        return a + b

    def outcome(function, start):
        x = torch.arange(8.0)
        return function(x[:4], torch.ones(4) if start is None else x[start : start + 4]), x

    warnings.filterwarnings("ignore", "Tarry lacks aten.as_strided_scatter")
    fast, (first, later) = compiled(function), starts
    torch.testing.assert_close(outcome(fast, first), outcome(function, first))
    with pytest.warns(UserWarning, match="shares memory in a new way"):
        torch.testing.assert_close(outcome(fast, later), outcome(function, later))


def test_arguments_that_are_only_read_may_overlap_in_any_way(torch, compiled):
    fast = compiled(lambda total, a, b: total.add_(a * b))
    total, x = torch.zeros(2), torch.arange(4.0)
    for a, b in (x[:2], torch.ones(2)), (x[:2], x[1:3]), (x[:2], x[2:]):
        fast(total, a, b)
    assert total.tolist() == [0, 6]


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_sizes_compile_nothing(torch, compiled, dynamic):
    def function(x, scale):
        rows, columns = x.shape
        flat = torch.cat([x[:, 1:], x[:, : columns // 2]], 1).reshape(-1)
        steps = torch.arange(columns) * scale / rows
        return flat.softmax(0), (x + steps).T, torch.ones(rows + 1).sum(), rows * columns

    fast = compiled(function, dynamic=dynamic)
    for step, shape in enumerate([(20, 37), (21, 39), (23, 43), (25, 47), (35, 51), (29, 67)]):
        if step == 3:
            before = ty.metrics()
        # The gaps between rows change with the size too.
        x = torch.randn(shape[0], shape[1] + step + 2)[:, : shape[1]]
        torch.testing.assert_close(fast(x, step + 2), function(x, step + 2), check_stride=True)
    used = ty.metrics() - before
    assert (used.traces, used.programs_built, used.programs_run) == (0, 0, 3)


def test_a_float_argument_may_change(torch, compiled):
    fast, x = compiled(lambda x, rate: x * rate + 1), torch.randn(5)
    for rate in (0.5, 0.25, 3.0, -1.5):
        torch.testing.assert_close(fast(x, rate), x * rate + 1)


def test_what_tarry_lacks_runs_in_pytorch_with_one_warning(torch, compiled):
    def function(x):
        y = torch.lgamma((x + 1).T)
        return torch.lgamma(y * 2 + x.T) - y

    fast = compiled(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (3, 4, 5):
            x = torch.rand(size, 2) + 2
            torch.testing.assert_close(fast(x), function(x), check_stride=True)
    [warning] = [each for each in caught if "Tarry" in str(each.message)]
    assert str(warning.message) == "Tarry lacks aten.lgamma, so PyTorch runs it"
    assert (warning.filename, warning.lineno) == (__file__, function.__code__.co_firstlineno + 1)


def test_other_dtypes_and_sizes_that_depend_on_data(torch, compiled):
    def function(x):
        turned = torch.view_as_real(torch.view_as_complex(x + 1) * 1j)
        chosen = turned[turned > 0]
        return chosen * chosen.shape[0] + x.argmax().item()

    fast = compiled(function)
    with pytest.warns(UserWarning, match="Tarry lacks") as caught:
        for x in (torch.randn(6, 2), torch.randn(6, 2), torch.tensor([-5.0, 5.0]).repeat(6, 1)):
            torch.testing.assert_close(fast(x), function(x))
    assert any("aten.mul.Tensor for torch.complex64" in str(each.message) for each in caught)


def test_random_operations_draw_pytorchs_numbers(torch, compiled):
    def function(x):
        dropped = torch.nn.functional.dropout(x * 2, 0.5)
        return dropped + torch.rand(8), torch.bernoulli(x.sigmoid()), torch.randn_like(x) * 2

    fast, x = compiled(function), torch.randn(8)
    with pytest.warns(UserWarning, match="Tarry lacks"):
        torch.manual_seed(1)
        found = [fast(x), fast(x)]
    torch.manual_seed(1)
    torch.testing.assert_close(found, [function(x), function(x)])


def test_training_follows_eager(torch, compiled):
    models = [model := small_network(torch), copy.deepcopy(model)]
    x, labels = torch.randn(4, 3, 8, 8), torch.tensor([0, 4, 2, 2])
    for each, forward in zip(models, (compiled(models[0]), models[1])):
        optimiser = torch.optim.SGD(each.parameters(), 0.05)
        for _ in range(3):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(forward(x), labels).backward()
            optimiser.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_a_second_derivative_is_refused(torch, compiled):
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        (slope,) = torch.autograd.grad(compiled(lambda x: x.sin().sum())(x), x, create_graph=True)
        slope.sum().backward()


def test_a_tangent_is_not_lost(torch, compiled):
    forward = torch.autograd.forward_ad
    fast, x = compiled(lambda x: x * 3), torch.ones(2)
    fast(x)
    with forward.dual_level(), pytest.warns(UserWarning, match="forward mode"):
        assert forward.unpack_dual(fast(forward.make_dual(x, x))).tangent.tolist() == [3, 3]


def test_autocast_and_inference_mode(torch, compiled):
    model, x = small_network(torch).eval(), torch.randn(2, 3, 8, 8)
    with torch.inference_mode(), torch.autocast("cpu"):
        found, expected = compiled(model)(x), model(x)
    assert found.dtype is torch.bfloat16
    torch.testing.assert_close(found, expected, atol=2**-7, rtol=2**-7)


def test_tarrys_own_options_change_no_answer(torch, agrees):
    with ty.options(promotion="strict", default_float=ty.float64):
        agrees(lambda x, n: (x * n, n / 3, n < 1.5), torch.randn(3), torch.arange(3))


def test_settings_of_the_default_back_end_are_refused(torch, compiled):
    with pytest.raises(Exception, match='backend="tarry" takes no mode'):
        compiled(lambda x: x + 1, mode="max-autotune")(torch.ones(2))
