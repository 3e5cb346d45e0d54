import random

import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, sample

CASES = [
    ("ij,jk", (2, 3), (3, 4)),
    ("ji", (2, 3)),
    ("Ba", (2, 3)),
    ("ii", (3, 3)),
    ("iji->ji", (3, 2, 3)),
    ("i,i", (4,), (4,)),
    ("i,j->ji", (2,), (3,)),
    (",ij->", (), (2, 3)),
    ("ij,jk->ik", (2, 0), (0, 3)),
    ("ij,jk->ik", (2, 1), (3, 4)),
    ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
    ("...ij,...jk", (5, 1, 2, 3), (4, 3, 2)),
    ("i...j,j->...i", (2, 3, 4, 5), (5,)),
    ("ab, bc, cd, de -> ea", (2, 3), (3, 4), (4, 5), (5, 6)),
    ("bi,oij,bj->bo", (2, 3), (4, 3, 5), (2, 5)),
]


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_einsum(case, device):
    subscripts, *shapes = case
    operands = [sample(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    with ty.options(device=device):
        agrees(lambda xp, *x: xp.einsum(subscripts, *x), *operands)


@pytest.mark.parametrize("seed", range(150))
def test_random_einsums(seed):
    rng = random.Random(seed)
    extents = {label: rng.choice([0, 1, 2, 2, 3, 3, 4]) for label in "abcde"}
    terms = ["".join(rng.choices("abcde", k=rng.randrange(4))) for _ in range(rng.randint(1, 4))]
    used = sorted(set("".join(terms)))
    subscripts = ",".join(terms) + "->" + "".join(rng.sample(used, rng.randint(0, len(used))))
    operands = []
    for term in terms:
        own = {label: 1 if rng.random() < 0.15 else extents[label] for label in sorted(set(term))}
        operands.append(sample([own[label] for label in term], "int64", rng.randrange(99)))
    agrees(lambda xp, *x: xp.einsum(subscripts, *x), *operands)


def test_a_chain_ending_in_a_vector_never_multiplies_two_matrices():
    a, b, v = (ty.asarray(sample(shape)) for shape in [(300, 300), (300, 300), 300])
    before = ty.metrics()
    ty.einsum("ij,jk,k->i", *(x.to_device("cpu") for x in (a, b, v))).eval()
    assert (ty.metrics() - before).bytes_allocated < 300 * 300 * 8


@pytest.mark.parametrize("axes", [0, 1, 2, (1, 0), ((0, -1), (-1, 1))])
def test_tensordot(axes):
    agrees(lambda xp, a, b: xp.tensordot(a, b, axes=axes), sample((2, 3, 3)), sample((3, 3, 2)))


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex64"])
@pytest.mark.parametrize(
    ("left", "right", "axis"),
    [((3,), (3,), -1), ((2, 1, 3), (4, 3), -1), ((2, 3, 1), (3, 4), -2), ((3, 2), (3, 4, 2), 0)],
)
def test_vecdot(dtype, left, right, axis):
    operands = sample(left, dtype), sample(right, dtype, seed=1)
    agrees(lambda xp, a, b: xp.vecdot(a, b, axis=axis), *operands)


def test_halves_accumulate_in_float32():
    ones = ty.ones(4096, ty.float16, device="cpu")
    assert ty.vecdot(ones, ones).item() == 4096


def test_symbolic_sizes():
    def program(xp, a, b):
        return xp.einsum("ij,kj,kk->i", a, a, b), xp.tensordot(b, a, axes=1), xp.vecdot(b, b)

    with ty.options(device="cpu"):
        agrees_compiled(program, lambda n: [sample((n, 3)), sample((n, n))])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ty.einsum("ij,jk", x, x), "'j' is 3 in one place and 2 in another"),
        (lambda x: ty.einsum("ii", x[:1]), "'i' is 1 in one place and 3 in another"),
        (lambda x: ty.einsum("i", x), "does not name the 2 axes"),
        (lambda x: ty.einsum("ij,jk", x), "describes 2 operands"),
        (lambda x: ty.einsum("ij->k", x), "though no operand does"),
        (lambda x: ty.einsum("ij->ii", x), "twice"),
        (lambda x: ty.einsum("...j->j", x), "needs '...'"),
        (lambda x: ty.einsum("i..", x), "cannot read"),
        (lambda x: ty.einsum("ij", x > 0), "takes numbers"),
        (lambda x: ty.tensordot(x, x, axes=1), "their sizes differ"),
        (lambda x: ty.tensordot(x, x, axes=3), "cannot contract 3 axes"),
        (lambda x: ty.vecdot(x, x[:, :1]), "their sizes differ"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ty.TarryError, match=message):
        call(ty.asarray(np.zeros((2, 3))))


@pytest.mark.parametrize("subscripts", ["ijk->kij", "iij->ji", "iii->i", "...ii->...i", "kji"])
def test_a_write_through_an_einsum_that_sums_nothing(subscripts):
    def program(xp, x):
        x = xp.asarray(x, copy=True)
        view = xp.einsum(subscripts, x)
        view[1:] *= -2
        return x

    agrees(program, sample((3, 3, 3)))
