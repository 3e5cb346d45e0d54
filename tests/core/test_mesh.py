import itertools
import pickle

import numpy as np
import pytest

import tarry as ty

MESH = ty.Mesh({"data": 2, "model": 3})


def test_meshes_and_shardings_are_values():
    sharding = ty.Sharding(MESH, [("data",), ()])
    assert sharding == ty.Sharding(ty.Mesh({"data": 2, "model": 3}), ("data", None))
    assert sharding.spec == ("data", None)
    assert pickle.loads(pickle.dumps(sharding)) in {sharding}
    assert ty.Mesh({"model": 3, "data": 2}) != MESH != ty.Mesh(MESH.axes, "xla:cpu")


@pytest.mark.parametrize(
    "spec",
    [(None, None), ("data", None), ("model", "data"), (("data", "model"), None)],
    ids=str,
)
def test_each_element_has_one_first_replica(spec):
    sharding = ty.Sharding(MESH, spec)
    for shape in itertools.product([0, 1, 5, 6, 7], [1, 4]):
        counts = np.zeros(shape)
        for device in range(MESH.size):
            counts[sharding.index(device, shape)] += sharding.replica(device) == 0
        assert (counts == 1).all()


def test_the_first_name_of_an_entry_is_the_coarsest():
    sharding = ty.Sharding(MESH, [("model", "data")])
    assert [sharding.index(device, (6,))[0].start for device in range(6)] == [0, 2, 4, 1, 3, 5]


def test_a_sharding_prints_as_a_grid():
    assert str(ty.Sharding(MESH, ("model", "data"))).splitlines()[1:] == [
        *("+---+---+", "| 0 | 3 |"),
        *("+---+---+", "| 1 | 4 |"),
        *("+---+---+", "| 2 | 5 |"),
        "+---+---+",
    ]
    assert "| 0, 3 | 1, 4 | 2, 5 |" in str(ty.Sharding(MESH, ("model",)))
    assert "| 0, 1, 2, 3, 4, 5 |" in str(ty.Sharding(MESH, ()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ty.Mesh((2, 2)), "name and size of each axis"),
        (lambda: ty.Mesh({}), "name and size of each axis"),
        (lambda: ty.Mesh({0: 2}), "is a string"),
        (lambda: ty.Mesh({"data": 0}), "at least 1"),
        (lambda: ty.Mesh({"data": 2.0}), "must be an integer"),
        (lambda: ty.Mesh({"data": 2}, "cpu"), "made of xla devices"),
        (lambda: ty.Sharding({"data": 2}, ()), "must be a ty.Mesh"),
        (lambda: ty.Sharding(MESH, "data"), "one entry for each axis"),
        (lambda: ty.Sharding(MESH, ("batch",)), "its axes are 'data', 'model'"),
        (lambda: ty.Sharding(MESH, ("data", "data")), "named twice"),
        (lambda: ty.Sharding(MESH, ("data",)).index(6, (4,)), "has devices 0 to 5, not 6"),
        (lambda: ty.Sharding(MESH, ("data",)).replica(-1), "has devices 0 to 5, not -1"),
        (lambda: ty.all_reduce(ty.ones(1)), "only inside a function for ty.shard_map"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ty.TarryError, match=message):
        call()
