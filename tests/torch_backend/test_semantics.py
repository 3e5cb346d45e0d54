"""Where Tarry's own meaning differs from PyTorch's, a compiled function has PyTorch's."""

import math

import pytest

pytestmark = pytest.mark.peers

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 1.0, -1.0, 1e-30, -7.0]


def test_special_values(torch, agrees):
    functional = torch.nn.functional

    def function(x, y):
        unary = [x.sign(), x.round(), x.relu(), x**0.5, x**-0.5, x**-2, x**3, x**0, 2**x]
        unary += [x.clamp(-1, 2), x.clamp(2, -1), functional.elu(x), functional.leaky_relu(x)]
        binary = [x % y, x.fmod(y), x // y, x.div(y, rounding_mode="trunc"), x**y, x.fmax(y)]
        binary += [x.maximum(y), x.copysign(y), x.atan2(y), x.logaddexp(y), x.clamp(min=y)]
        both = x * y
        folds = [*both.max(1), both.argmin(1), *both.sort(stable=True, descending=True)]
        pooled = functional.max_pool2d(both[None], 2, padding=1, return_indices=True)
        return torch.stack(unary), torch.stack(binary), folds, pooled, x.bool(), both.softmax(1)

    agrees(function, torch.tensor(SPECIAL), torch.tensor(SPECIAL)[:, None])


def test_integers(torch, agrees):
    def function(x, y, byte):
        divided = [x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), 7 % y, x.fmod(-2)]
        shifted = [x << y, x >> y, x << 70, x >> 70, x & 5, 3 | x, x**y, 2**x]
        wrapped = [byte + 300, byte * -1, byte - 200, byte < 300, byte == -1, byte.clamp(5, 250)]
        return divided, shifted, wrapped, (byte * -1.5).to(torch.uint8), x.to(torch.int8)

    x, y = torch.tensor([-300, -7, -1, 0, 1, 2, 7]), torch.tensor([[-3], [-2], [-1], [1], [4]])
    agrees(function, x, y, torch.tensor([0, 100, 255], dtype=torch.uint8))


def test_promotion(torch, agrees):
    def function(n, half, double, flag):
        sums = n + 0.5, n / n, n + half, half + double, n * double, flag + flag, flag + 1
        tests = n == 16777217.0, half == 0.1, half < double, n > double, flag == 2, flag < n
        joined = torch.cat([n, half]), torch.where(flag, n, 0.5), flag.sum(), n.sqrt()
        return sums, tests, joined, half * 1e5 / 1e6, torch.add(n, flag, alpha=3)

    n, half = torch.tensor([16777216, 3], dtype=torch.int32), torch.tensor([0.1, 2.0]).half()
    agrees(function, n, half, torch.tensor(0.1, dtype=torch.float64), torch.tensor([True, False]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_only_a_factor_escapes_rounding_to_half_precision(torch, agrees, dtype):
    def function(x, scalar):
        return [[x - y, x % y, x * y, y * x, x / y, x // y] for y in (2.7, scalar)]

    x = torch.tensor([2.7, 3, 100, 127, 0.1], dtype=getattr(torch, dtype))
    agrees(function, x, torch.tensor(2.7, dtype=torch.float64), atol=0, rtol=0)


def test_a_limit_beyond_the_dtype_is_pytorchs_to_judge(torch, compiled):
    byte = torch.tensor([1, 100], dtype=torch.uint8)
    with pytest.warns(UserWarning, match="aten.clamp with these arguments"):
        assert torch.equal(compiled(lambda x: x.clamp(-1))(byte), byte.clamp(-1))


def test_index_fill_counts_from_the_end(torch, agrees):
    agrees(lambda x, n: x.index_fill(1, n, 5), torch.randn(2, 4), torch.tensor([-1, 1]))


def test_masked_attention(torch, agrees):
    attend = torch.nn.functional.scaled_dot_product_attention

    def function(query, key, mask):
        grouped = attend(query, key[:, :2], key[:, 2:], enable_gqa=True)
        return attend(query, key, key, mask), attend(query, key, key, is_causal=True), grouped

    mask = torch.rand(3, 5) > 0.5
    mask[1] = False
    agrees(function, torch.randn(2, 4, 3, 8), torch.randn(2, 4, 5, 8), mask)


FAULTS = {
    "floor_divide": (lambda torch, x, n: n // (n - 1), 1),
    "remainder": (lambda torch, x, n: 5 % (n - 1), 1),
    "index": (lambda torch, x, n: x[n], 4),
    "embedding": (lambda torch, x, n: torch.embedding(x, n), -1),
    "gather": (lambda torch, x, n: x.gather(1, n[None]), -1),
    "index_select": (lambda torch, x, n: x.index_select(0, n), 4),
    "scatter": (lambda torch, x, n: x.scatter(1, n[None], 1.0), -1),
    "index_put": (lambda torch, x, n: x.index_put((n, n), x[0, 0], accumulate=True), 3),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_value_raises_pytorchs_error_at_the_users_line(torch, compiled, name):
    function, bad = FAULTS[name]
    fast, x, good = compiled(function), torch.randn(4, 3), torch.tensor([0, 2])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(torch, x, torch.tensor([0, bad]))
    with pytest.raises(expected.type) as found:
        fast(torch, x, torch.tensor([0, bad]))
    assert str(found.value) == str(expected.value)
    assert f"{__file__}:{function.__code__.co_firstlineno} " in found.value.__notes__[0]
    torch.testing.assert_close(fast(torch, x, good), function(torch, x, good))
