import tarry as ty


def test_defaults_follow_the_options():
    info = ty.__array_namespace_info__()
    with ty.options(default_float=ty.float64, device="reference"):
        assert info.default_dtypes()["complex floating"] is ty.asarray(1j).dtype is ty.complex128
        assert info.default_device() is ty.zeros(1).device
    assert info.default_device() in info.devices()


def test_dtypes_are_those_that_the_standard_names():
    info = ty.__array_namespace_info__()
    assert len(info.dtypes()) == 13
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
