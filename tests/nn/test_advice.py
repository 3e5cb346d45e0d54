import pytest

from tarry import nn


@pytest.mark.parametrize(
    ("module", "name", "ending"),
    [
        (nn, "Parameter", "is a parameter"),
        (nn.init, "zeros_", "= 0"),
        (nn, "Nothing", "has no attribute 'Nothing'"),
    ],
)
def test_a_missing_name_says_what_to_write(module, name, ending):
    with pytest.raises(AttributeError, match=f"{ending}$"):
        getattr(module, name)
