from benchmarks import training
from benchmarks.trainers import COMPILED, EAGER


class Canned:
    """Rivals whose answers are given."""

    def __init__(self, losses):
        self.losses, self.failures = losses, {}

    def fail(self, name, reason):
        self.failures[name] = reason

    def ask(self, method, *arguments, rounds=1):
        first = {"first_call": 1.0, "first_peak_bytes": 10**7, "peak_bytes": 10**6}
        return {
            name: [first | {"losses": losses}]
            if method == "first_steps"
            else [0.002 * place] * rounds
            for place, (name, losses) in enumerate(self.losses.items(), 1)
            if name not in self.failures
        }


def test_a_library_whose_losses_stray_has_no_time():
    nan = float("nan")
    rivals = Canned({COMPILED: [2, 1.0001], "jax.jit": [2, 1.1], EAGER: [2, 1], "other": [2, nan]})
    measured = training.measure(rivals, rounds=3)
    assert (list(measured), list(rivals.failures)) == ([COMPILED, EAGER], ["jax.jit", "other"])
    results = {"libraries": list(rivals.losses), "cases": {"mlp": measured}}
    assert "3.00x" in training.render(results)[0]


def test_nothing_is_timed_unchecked():
    assert training.measure(Canned({COMPILED: [2, 1]}), rounds=1) == {}
