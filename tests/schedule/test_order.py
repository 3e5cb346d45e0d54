import numpy as np

import tarry as ty


def test_an_update_waits_for_the_readers_of_its_base_however_its_size_is_spelt():
    def program(xp, x, y, z):
        sums = xp.cumulative_sum(xp.cumulative_sum(z) + x)
        scaled = xp.sum(sums) * z
        x.reshape((-1, 2))[0] = y
        return scaled, x

    compiled = ty.compile(lambda *arguments: program(ty, *arguments))
    for count in (10_000, 20_000):
        arguments = [np.ones(count), np.array([100.0, 200.0]), np.ones(count)]
        results = compiled(*map(ty.asarray, arguments))
        for result, wanted in zip(results, program(np, *arguments), strict=True):
            np.testing.assert_array_equal(result.numpy(), wanted)
