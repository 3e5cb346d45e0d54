import tarry as ty
from examples import digits


def test_it_reaches_97_percent_on_held_out_images_from_one_trace(capsys):
    before = ty.metrics()
    assert digits.main() >= 0.97
    assert (ty.metrics() - before).traces == 1
    assert "of 450 held-out images" in capsys.readouterr().out
