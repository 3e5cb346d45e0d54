"""Small programs modelled on faults that peer libraries shipped.

Each docstring names the kind of fault, and cases of one kind share a number.

Each case_<name>(xp) returns one array or a tuple of arrays; xp = numpy (2.1 or
later) gives the right value. Compare shape, dtype and values, with NaN equal to
NaN. Compare exactly, except the names in APPROXIMATE (rtol 1e-5). Some cases
overflow or divide by zero on purpose: run NumPy under errstate(all="ignore").

float(...) and int(...) calls whose result is dropped are deliberate: they make a
lazy library evaluate that one array at that point. No case uses a negative slice
step or writes through flip(), because NumPy and PyTorch differ on both.
"""

APPROXIMATE = {"case_variance_large_offset", "case_asinh_large"}


def _ramp(xp, shape, dtype):
    """0, 1, 2, ... in the given shape, as stored data rather than a lazy arange."""
    n = 1
    for size in shape:
        n *= size
    return xp.reshape(xp.asarray(list(range(n)), dtype=dtype), shape)


def case_pending_read_then_view_write(xp):
    """K1: a pending read sees a later write."""
    x = xp.asarray([3, 5, 7], dtype=xp.int32)
    int(x[0])
    doubled = x * 2
    x[1:2] = 40
    int(x[1])
    return doubled, x


def case_same_op_then_in_place(xp):
    """K1: a pending read sees a later write."""
    x = xp.asarray([2.0, 3.0], dtype=xp.float32)
    y = x * x
    x *= x
    return y, x


def case_view_survives_evaluation(xp):
    """K2: a write through a view is lost."""
    base = xp.zeros((6,), dtype=xp.float32)
    grid = xp.reshape(base, (2, 3))
    float(grid[0, 0]), float(base[0])
    grid[1, 1] = 8.0
    base[0] = 2.0
    return base, grid


def case_add_own_transpose(xp):
    """K3: a kernel overwrites what it still has to read."""
    # Assignment form: PyTorch is meant to refuse the += form.
    x = _ramp(xp, (3, 3), xp.int64)
    x[...] = x + xp.permute_dims(x, (1, 0))
    return x


def case_shift_through_copy(xp):
    """K3: a kernel overwrites what it still has to read."""
    x = _ramp(xp, (5,), xp.float32)
    x[1:] = xp.asarray(x[:-1], copy=True)
    return x


def case_roll_row_into_itself(xp):
    """K3: a kernel overwrites what it still has to read."""
    x = _ramp(xp, (2, 5), xp.float32)
    x[1, :] = xp.roll(x[1, :], 2, axis=0)
    return x


def case_neutral_op_gives_new_storage(xp):
    """K4: two separate tensors end up sharing a buffer."""
    x = xp.asarray([1.0, 2.0], dtype=xp.float32)
    times, plus, over = x * 1.0, x + 0.0, x / 1.0
    float(times[0]), float(plus[0]), float(over[0])
    times += 10.0
    plus += 20.0
    over += 30.0
    return x, times, plus, over


def case_results_kept_across_calls(xp):
    """K4: two separate tensors end up sharing a buffer."""
    kept = []
    for k in (1.0, 2.0, 3.0, 4.0):
        total = xp.sum(xp.asarray([k, k, k], dtype=xp.float32), axis=0, keepdims=True)
        float(total[0])
        kept.append(total)
    return xp.concat(kept)


def case_arguments_alias_on_second_call(xp):
    """K5: the cache key leaves out something the code depends on."""

    def bump_then_multiply(p, q):
        p += 1.0
        out = p * q
        float(out[0])
        return out

    apart = bump_then_multiply(xp.ones((3,), dtype=xp.float32), xp.ones((3,), dtype=xp.float32))
    shared = xp.ones((4,), dtype=xp.float32)
    return apart, bump_then_multiply(shared[:3], shared[1:])


def case_times_zero_keeps_nan(xp):
    """K6: a rewrite that holds for real numbers but not for floats."""
    x = xp.asarray([float("inf"), float("nan"), 5.0], dtype=xp.float32)
    return x * 0


def case_mask_bias_not_reassociated(xp):
    """K6: a rewrite that holds for real numbers but not for floats."""
    keep = xp.asarray([1.0, 1.0], dtype=xp.float32)
    logits = xp.asarray([2.0, 0.5], dtype=xp.float32)
    biased = logits + (1.0 - keep) * -1e25
    return biased - xp.max(biased, axis=0, keepdims=True)


def case_softmax_of_scaled_logits(xp):
    """K7: one value is rounded differently in two places."""
    scaled = xp.asarray([0.3, 0.7, 0.1], dtype=xp.float32) * 3.3e13
    weights = xp.exp(scaled - xp.max(scaled, axis=0, keepdims=True))
    return weights / xp.sum(weights, axis=0, keepdims=True)


def case_constant_keeps_last_bit(xp):
    """K7: one value is rounded differently in two places."""
    x = xp.asarray([2.0**25], dtype=xp.float32)
    return xp.astype(x * (1.0 / 3.0), xp.int64)


def case_float_int_bool_chain(xp):
    """K8: fusion skips a cast, a wrap or a promotion."""
    x = xp.asarray([0.75, -0.5, 1.5], dtype=xp.float32)
    return xp.astype(xp.astype(x, xp.int32), xp.bool)


def case_half_round_trip(xp):
    """K8: fusion skips a cast, a wrap or a promotion."""
    # float16 is outside the standard; NumPy and PyTorch both have it.
    x = xp.asarray([2049.0, 70000.0, 1e-9], dtype=xp.float32)
    return xp.astype(xp.astype(x, xp.float16), xp.float32)


def case_scalar_takes_tensor_dtype(xp):
    """K8: fusion skips a cast, a wrap or a promotion."""
    return xp.asarray([0.1, 0.2], dtype=xp.float32) == 0.1


def case_argmax_picks_nan(xp):
    """K9: a reduction depends on layout, lanes or accumulator."""
    nan = float("nan")
    x = xp.asarray([[nan, 6.0, 1.0], [6.0, nan, 7.0]], dtype=xp.float32)
    return xp.argmax(x, axis=1)


def case_variance_large_offset(xp):
    """K9: a reduction depends on layout, lanes or accumulator."""
    x = xp.asarray([99999.0, 100001.0] * 32, dtype=xp.float32)
    return xp.var(x, axis=0, correction=0, keepdims=True)


def case_half_mean(xp):
    """K9: a reduction depends on layout, lanes or accumulator."""
    # float16 is outside the standard; NumPy and PyTorch both have it.
    return xp.mean(xp.full((4096,), 32.0, dtype=xp.float16), axis=0, keepdims=True)


def case_empty_contraction(xp):
    """K9: a reduction depends on layout, lanes or accumulator."""
    float((xp.full((2, 3), 7.0, dtype=xp.float32) + 1.0)[0, 0])  # leave a dirty buffer
    a = xp.ones((2, 0), dtype=xp.float32)
    return a @ xp.ones((0, 3), dtype=xp.float32), xp.sum(a, axis=1)


def case_identity_permute_before_matmul(xp):
    """K10: a shape rewrite is applied outside its conditions."""
    a = xp.asarray([[1.0, 2.0], [3.0, 4.0]], dtype=xp.float32)
    b = xp.asarray([[1.0, 0.0], [0.0, 1.0]], dtype=xp.float32)
    return xp.permute_dims(a, (0, 1)) @ b + xp.ones((2,), dtype=xp.float32)


def case_elementwise_between_reversals(xp):
    """K11: index arithmetic has the wrong width, sign or bounds."""
    # flip() stands in for negative-step slices.
    x = xp.asarray([1.0, 2.0, 3.0, 4.0], dtype=xp.float32)
    out = xp.zeros((4,), dtype=xp.float32)
    out += xp.flip(xp.flip(x, axis=0) * 3.0, axis=0)
    return out


def case_arange_product_past_int32(xp):
    """K11: index arithmetic has the wrong width, sign or bounds."""
    return xp.arange(4, dtype=xp.int64) * 1_500_000_000


def case_asinh_large(xp):
    """K12: an op is lowered to a textbook formula or a bare instruction."""
    return xp.asinh(xp.asarray([1e30, -1e30], dtype=xp.float32))


def case_batch_one_then_others(xp):
    """K13: a symbolic size is frozen at its first value."""
    outs = []
    for n in (1, 3, 0, 2):
        rows = _ramp(xp, (n, 2), xp.float32)
        total = xp.sum(rows + xp.ones((1, 2), dtype=xp.float32), axis=0)
        float(total[0])
        outs.append(total)
    return xp.stack(outs)


def case_deep_chain(xp):
    """K14: graph, compile time or memory grows without bound."""
    x = xp.asarray([0, 1], dtype=xp.int64)
    for _ in range(1500):  # deeper than Python's default recursion limit
        x = (x + 3) % 7
    return x


def case_many_updates_through_one_view(xp):
    """K14: graph, compile time or memory grows without bound."""
    base = xp.zeros((2, 3), dtype=xp.int32)
    window = xp.reshape(base, (6,))[2:4]
    for _ in range(50):
        window += 1
        int(window[0])
    return base


def case_repeated_stencil(xp):
    """K14: graph, compile time or memory grows without bound."""
    x = xp.asarray([1, 0, 0, 0, 0], dtype=xp.int64)
    for _ in range(30):  # 2**30 loads per element if every step is inlined
        x = xp.roll(x, 1, axis=0) + xp.roll(x, -1, axis=0)
    return x


def case_scalars_that_happen_to_match(xp):
    """K14: graph, compile time or memory grows without bound."""
    x = xp.asarray([8.0], dtype=xp.float32)
    outs = []
    for rate in (0.5, 0.25, 0.125):  # the first pass has rate == the other scalar
        y = x * rate + 0.5
        float(y[0])
        outs.append(y)
    return xp.concat(outs)


def case_dlpack_keeps_strides(xp):
    """K18: layout or ownership is lost at the library's border."""
    view = xp.permute_dims(_ramp(xp, (2, 3), xp.float32), (1, 0))[1:, :]
    return xp.from_dlpack(view) + 1.0


def case_scalar_added_to_sum(xp):
    """K21: a per-shard result is taken for the global one."""
    return xp.sum(_ramp(xp, (6,), xp.float32), axis=0, keepdims=True) + 100.0


def case_mean_over_uneven_rows(xp):
    """K21: a per-shard result is taken for the global one."""
    x = xp.asarray([[0.0], [0.0], [9.0]], dtype=xp.float32)
    return xp.mean(x, axis=0), xp.mean(x[2:, :], axis=0)
