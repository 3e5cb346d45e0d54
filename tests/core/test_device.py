import copy
import subprocess
import sys

import pytest

import tarry as ty


def test_a_name_gives_the_one_device():
    device = ty.Device("cpu")
    assert device is ty.zeros(1, device="cpu").device is copy.deepcopy(device)
    with pytest.raises(ty.DeviceError, match="there is no device 'cpus'"):
        ty.Device("cpus")


def test_xla_takes_a_platform():
    device = ty.Device("xla:tpu")
    assert device is ty.Device("xla:tpu") is copy.deepcopy(device) is not ty.Device("xla")
    assert (device.kind, str(device)) == ("xla", "xla:tpu")
    with pytest.raises(ty.DeviceError, match="as in 'xla:cpu'"):
        ty.Device("xla:0")


def test_without_jax_the_error_says_what_to_install():
    script = (
        "import sys, tarry as ty\n"
        "assert ty.ones(2).sharding is None and ty.Mesh({'data': 2}) and 'jax' not in sys.modules\n"
        "sys.modules['jax'] = None\n"
        "ty.ones(2, device='xla').tolist()"
    )
    outcome = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs jax, which is not installed: pip install 'tarry[xla]'" in outcome.stderr
