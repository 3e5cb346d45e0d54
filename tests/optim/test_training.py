"""Whole training steps on the CPU: what they compile, what they keep, and what they compute."""

import gc
import tracemalloc

import numpy as np
import pytest

import tarry as ty
from benchmarks import trainers
from tarry import nn, optim

MLP = trainers.Mlp((24, 32, 10), batch_size=16)


def addresses(tensors):
    """In no order: a weight and its two moments may trade places."""
    return {x._storage.node.payload.address for x in tensors}


def training(transform):
    model = MLP.module(nn)
    model.load_state_dict(MLP.weights())
    optimizer = optim.AdamW(model)

    @transform
    def step(x, labels):
        loss, gradients = ty.value_and_grad(lambda m: nn.cross_entropy(m(x), labels))(model)
        optimizer.step(gradients)
        return loss

    return model, optimizer, step


BOTH_WAYS = pytest.mark.parametrize(
    "transform", [ty.compile, lambda f: f], ids=["compiled", "lazy"]
)


@BOTH_WAYS
def test_parameters_and_state_stay_in_their_buffers_and_a_schedule_compiles_nothing(transform):
    model, optimizer, step = training(transform)
    (group,), batch = optimizer._groups, list(map(ty.asarray, MLP.batch(0)))
    tensors = [*model.parameters(), *(x for slots in group.state.values() for x in slots.values())]
    for number in range(8):
        if number == 2:
            before, places = ty.metrics(), addresses(tensors)
        optimizer.lr = 0.1 / (number + 1)
        loss = step(*batch)
        assert number < 2 or addresses(tensors) == places
    used = ty.metrics() - before
    assert (used.traces, used.programs_built, used.kernels_compiled) == (0, 0, 0)
    assert loss.item() < 0.5


@pytest.mark.parametrize("held", [np.asarray, ty.asarray], ids=["arrays", "slices of a tensor"])
def test_a_short_last_batch_costs_no_trace_and_no_kernel(held):
    (*_, step), (*_, plain) = training(ty.compile), training(lambda f: f)
    x, labels = (held(np.concatenate(each)) for each in zip(*map(MLP.batch, range(3))))
    rows = [slice(0, 16), slice(16, 32), slice(32, 45), slice(0, 16), slice(47, 48)]
    losses = [step(x[rows[0]], labels[rows[0]]).item()]
    before = ty.metrics()
    losses += [step(x[each], labels[each]).item() for each in rows[1:]]
    used = ty.metrics() - before
    assert (used.traces, used.programs_built, used.kernels_compiled) == (0, 0, 0)
    expected = [plain(ty.asarray(x[each]), ty.asarray(labels[each])).item() for each in rows]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [ty.compile, pytest.param(lambda f: f, marks=pytest.mark.slow)],
    ids=["compiled", "lazy"],
)
def test_memory_is_flat_over_1000_steps(transform):
    *_, step = training(transform)
    batch = MLP.batch(0)

    def held_after(steps):
        for _ in range(steps):
            step(*map(ty.asarray, batch))  # The loss is never read.
        gc.collect()
        return len(gc.get_objects())

    objects = held_after(20)
    assert held_after(880) - objects < 1500  # The list of pending tensors is pruned at 1,024.
    tracemalloc.start()
    try:
        held_after(50)
        before = tracemalloc.get_traced_memory()[0]
        held_after(50)
        assert tracemalloc.get_traced_memory()[0] - before < 1 << 17
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_step_keeps_only_the_activations_that_it_needs():
    task = trainers.Transformer(layers=2)
    trainer = trainers.TarryCompiled(task)
    batch = list(map(trainer.place, task.batch(0)))
    trainer.step(*batch)
    hidden = 4 * task.batch_size * task.length * task.width
    # A layer keeps its input and what attention adds to it, both normed, q, k and v, the weights of
    # four heads, their mixture, and the wide layer before and after GELU.
    kept = task.layers * (2 + 2 + 3 + 4 + 1 + 8) * hidden
    summary = str(ty.explain(trainer.update)).splitlines()[0]
    temporaries = float(summary.split(" MB of temporaries")[0].split()[-1]) * 1e6
    assert temporaries < kept + 8 * hidden


@pytest.mark.peers
@pytest.mark.parametrize("ours", [trainers.TarryCompiled, trainers.TarryLazy])
def test_20_adamw_steps_of_a_transformer_follow_pytorch(ours):
    task = trainers.Transformer(layers=2, width=32, heads=2, length=16, batch_size=4, vocabulary=24)
    found, expected = (
        [trainer.step(*map(trainer.place, task.batch(k))) for k in range(20)]
        for trainer in (ours(task), trainers.TorchEager(task))
    )
    assert expected[-1] < expected[0] - 0.3
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
