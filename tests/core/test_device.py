import copy

import pytest

import tarry as ty


def test_a_name_gives_the_one_device():
    device = ty.Device("cpu")
    assert device is ty.zeros(1, device="cpu").device is copy.deepcopy(device)
    with pytest.raises(ty.DeviceError, match="there is no device 'cpus'"):
        ty.Device("cpus")
