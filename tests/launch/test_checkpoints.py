"""Several processes saving tensors that are not sharded, which takes no JAX."""

import pytest

import tarry as ty


def test_common_values_are_written_once_and_each_rank_keeps_its_own(launcher):
    script = launcher.script("""
        import numpy as np
        tree = {"a": np.ones(3), "b": np.ones(4), "own": np.arange(rank * 2), "seed": rank, "n": 5}
        ty.save_checkpoint("run", tree)
        found = ty.load_checkpoint("run")
        print(found["a"].tolist(), found["own"].tolist(), found["seed"], found["n"])
        for folder, value in [("run", {rank: 1}), (f"run{rank}", 1), ("run", [1, set()][rank])]:
            try:
                ty.save_checkpoint(folder, value)
            except ty.TarryError as error:
                print(error.message)
    """)
    job = launcher.start("-n", 2, script).end()
    for rank, own in enumerate([[], [0, 1]]):
        loaded, trees, folders, leaves = job.lines(rank)
        assert loaded == f"[1.0, 1.0, 1.0] {own} {rank} 5"
        assert "ranks 0 and 1 are saving different trees" in trees
        assert "run1 is not the folder that rank 0 is saving in" in folders
        assert "which is a set" in leaves
    assert job.lines(0)[3].startswith("rank 1 could not save")
    files = sorted((launcher.folder / "run").glob("*/*"))
    assert [list(ty.load(file)) for file in files] == [["a[0:3]"], ["b[0:4]", "own@1[0:2]"]]
    with pytest.warns(UserWarning, match="each had their own 'own', 'seed'") as heard:
        assert ty.load_checkpoint(launcher.folder / "run")["seed"] == 0
    assert heard[0].filename == __file__


@pytest.mark.slow
def test_saving_on_one_rank_alone_is_explained(launcher):
    script = launcher.script("\nif rank == 0: ty.save_checkpoint('run', 1)")
    message = "rank 1 finished without coming to ty.save_checkpoint, where rank 0 is waiting"
    assert message in launcher.start("-n", 2, script).end(1).err
