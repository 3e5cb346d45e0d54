import pytest

from tarry.core.dtypes import float32
from tarry.ir import build
from tarry.runtime.relations import Relations


def formulas(*samples, nodes=()):
    return list(map(str, Relations(samples, len(samples[0]), nodes).formulas))


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([(10, 3, 10), (17, 3, 17)], ["n0", "3", "n0"]),
        ([(10, 8, 40), (17, 15, 68)], ["n0 + 2", "n0", "4*n0 + 8"]),
        ([(10, 90), (17, 83)], ["n0", "-1*n0 + 100"]),
        ([(10, 11), (17, 18), (20, 30)], ["n0", "n1"]),
    ],
)
def test_guesses(samples, expected):
    assert formulas(*samples) == expected


def test_a_reshape_suggests_a_product():
    x = build.parameter(0, (5, 7), float32)
    nodes = [x, build.reshape(x, (35,))]
    assert formulas((5, 7, 35), (6, 11, 66), nodes=nodes) == ["n0", "n1", "n0*n1"]


def test_every_guess_and_bound_is_checked():
    relations = Relations([(10, 8, 3, 90), (17, 15, 3, 83)], 4, ())
    assert relations.bind((30, 28, 3, 70)) == [28]
    for numbers in [(30, 27, 3, 70), (30, 28, 4, 70), (3, 1, 3, 97), (99, 97, 3, 1)]:
        assert relations.bind(numbers) is None
