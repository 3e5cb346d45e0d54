"""Values that stay on the device, and what the runtime promises of any back end."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tarry as ty
from tests.support.meshes import LINE

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("on_xla")]


def buffer_of(x):
    return x.eval()._storage.node.payload


def addresses(x):
    return [each.data.unsafe_buffer_pointer() for each in buffer_of(x).jax_array.addressable_shards]


def test_values_reach_the_host_only_when_they_are_read():
    x = (ty.arange(6) * 2).eval()
    y = (x + 1).eval()
    assert buffer_of(x)._on_host is None
    assert y.tolist() == [1, 3, 5, 7, 9, 11]
    assert type(buffer_of(y.to_device("cpu"))).__name__ == "Buffer"
    assert (y[::-2].to_device("cpu") * 2).tolist() == [22, 14, 6]


def test_a_weight_from_the_host_is_sent_once():
    weight = ty.asarray(np.ones((256, 256), np.float32))
    weight.sum().eval()
    before = ty.metrics()
    assert weight.sum().item() == 256 * 256
    assert (ty.metrics() - before).bytes_allocated < 100


@pytest.mark.parametrize("transform", [lambda function: function, ty.compile])
@pytest.mark.parametrize("rows", [64, 63])
def test_an_update_reuses_the_memory_that_nothing_else_holds(transform, rows):
    x = ty.shard(np.zeros((rows, 64)), LINE, ("data", None))

    @transform
    def advance():
        x[...] += 1

    advance()
    before = addresses(x)
    advance()
    assert addresses(x) == before
    copy, snapshot = x.copy(), x.numpy()
    advance()
    assert (x.numpy() == 3).all() and (copy.numpy() == 2).all() and (snapshot == 2).all()


def test_an_executable_copies_on_the_device_what_it_may_not_overwrite():
    def advance(x):
        x += 1

    x = ty.shard(np.zeros(8, np.float32), LINE, ("data",))
    copy = x.copy()
    ty.compile(advance, args=[ty.InputInfo((8,), ty.float32)])(x)
    assert (x.tolist(), copy.tolist(), x.sharding.spec) == ([1] * 8, [0] * 8, ("data",))


def test_the_hosts_memory_is_never_shared_with_the_device():
    array = np.zeros(1024)
    result = ty.compile(lambda x: x.copy())(array)
    array += 1
    assert not result.numpy().any()
    exported = np.from_dlpack(result)
    assert not exported.flags.writeable
    with pytest.raises(BufferError, match="it is on xla"):
        np.from_dlpack(result, copy=False)


def test_a_bad_index_fails_only_what_depends_on_it():
    table = ty.shard(np.arange(8), LINE, ("data",))
    bad, good = table[table + 1], table * 2
    ty.eval(bad, good)
    assert good.tolist() == list(range(0, 16, 2))
    with pytest.raises(IndexError, match="index 8 is out of bounds") as caught:
        (bad + 1).tolist()
    assert "table[table + 1]" in str(caught.value)


def test_host_calls_and_measured_sizes():
    array = np.arange(16.0).reshape(4, 4) ** 2 + np.eye(4)
    x = ty.shard(array, LINE, ("data", None))
    np.testing.assert_allclose((ty.linalg.inv(x * 2) @ x).numpy(), np.eye(4) / 2, atol=1e-12)
    large = ty.compile(lambda x: x[x > 100] + 1)
    for scale in (1, 2):
        assert large(x * scale).tolist() == (array[array * scale > 100] * scale + 1).tolist()


def test_new_scalars_and_offsets_compile_nothing():
    @ty.compile
    def put(x, position, value):
        x[position] = value

    x = ty.zeros((8, 2)).eval()
    for position in range(8):
        before = ty.metrics()
        put(x, position, position * -0.5)
        assert (ty.metrics() - before).kernels_compiled == (position == 0)
    assert x.numpy().tobytes() == np.repeat(np.arange(8, dtype="f") * -0.5, 2).tobytes()


def test_the_users_jax_settings_neither_change_nor_matter():
    import jax

    before = dict(jax.config.values)
    with (
        jax.debug_nans(True),
        jax.disable_jit(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow"),
    ):
        x = ty.shard(np.array([2**40, 0, 1]), LINE, ("data",))
        assert (x * x // 3 + x).tolist() == [2**40, 0, 1]
        assert np.isnan((x / x).numpy()).tolist() == [False, True, False]
    assert dict(jax.config.values) == before
    assert jax.numpy.arange(1).dtype == np.int32


@pytest.mark.parametrize("setting", ["disable_jit", "debug_nans", "debug_infs"])
def test_each_debugging_setting_is_overridden_when_it_comes_alone(setting):
    import jax

    x = ty.asarray([0.0, 1.0], device="xla")
    with getattr(jax, setting)(True):
        np.testing.assert_array_equal((x / 0).numpy(), [np.nan, np.inf])


def test_it_runs_inside_a_function_that_jax_is_tracing():
    import jax

    def times(y):
        x = ty.shard(np.arange(5), LINE, ("data",)) + ty.ones(5, ty.int64).eval()
        return y * ((x * 2**40).sum().item() >> 40) * x.tolist()[1]

    assert jax.jit(times)(1.0) == jax.grad(times)(1.0) == 30


def test_a_profile_counts_a_program_as_one_kernel():
    x = ty.arange(4.0).eval()
    with ty.profile() as profile:
        (x * x + 1).eval()
    assert [each.calls for each in profile.kernels] == [1]
    assert "xla" in str(profile)


def test_an_unknown_platform_and_too_few_devices():
    with pytest.raises(ty.DeviceError, match="jax cannot use the device xla:abacus"):
        ty.ones(1, device="xla:abacus").tolist()
    with pytest.raises(ty.DeviceError, match="set TARRY_XLA_CPU_DEVICES=8"):
        ty.shard(ty.ones(8), ty.Mesh({"data": 8}), ("data",))


def test_the_variable_gives_virtual_devices():
    script = (
        "import tarry as ty\n"
        "print(len(ty.shard(ty.Tensor([1, 2]), ty.Mesh({'data': 3}), ('data',)).local_shards))"
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "TARRY_XLA_CPU_DEVICES": "3"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"3\n"


def test_running_out_of_memory_names_the_tensor():
    with pytest.raises(MemoryError, match=r"tensor of shape \(1125899906842624,\)"):
        (ty.arange(2**50) + 1).eval()
