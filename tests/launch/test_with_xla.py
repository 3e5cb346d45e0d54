"""Processes that compute together, over loopback."""

import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import tarry as ty
from tests.support.launching import free_port

pytestmark = [pytest.mark.peers, pytest.mark.slow]

TRAINING = Path(__file__).with_name("training.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"
ONE_DEVICE = {"TARRY_XLA_CPU_DEVICES": "1"}


def losses(job, rank=0):
    words = [line.split() for line in job.lines(rank) if line.startswith("loss")]
    return {int(number): float(loss) for _, number, loss in words}


def test_training_follows_one_process_and_survives_a_kill_in_a_save(launcher):
    def train(processes, *arguments):
        return launcher.start("-n", processes, TRAINING, *arguments, environment=ONE_DEVICE)

    alone, whole = train(1, "alone").end(), train(2, "whole").end()
    assert list(losses(alone)) == list(range(1, 13))
    assert losses(whole, 0) == losses(whole, 1) == pytest.approx(losses(alone), rel=1e-5)

    killed = train(2, "run", 1, 8)
    killed.wait_for("dying")
    killed_at = time.monotonic()
    assert "rank 1 was killed by SIGKILL" in killed.end(137).err
    assert time.monotonic() - killed_at < 30
    assert len(list((launcher.folder / "run").glob("tarry-shards-*"))) == 2
    shutil.copytree(launcher.folder / "run", launcher.folder / "copy")

    resumed, rest = train(2, "run").end(), {k: x for k, x in losses(whole).items() if k > 4}
    assert losses(resumed) == rest
    assert resumed.lines(0)[-1] == whole.lines(0)[-1]
    assert len(list((launcher.folder / "run").glob("tarry-shards-*"))) == 1
    assert losses(train(1, "copy").end()) == pytest.approx(rest, rel=1e-5)


def test_the_example_learns_on_two_hosts(launcher):
    port = free_port()
    jobs = [launcher.host(rank, port, EXAMPLE, "run", environment=ONE_DEVICE) for rank in (0, 1)]
    found = re.findall(r"step (\d+): loss (.*)", jobs[0].end().out)
    assert found[-1][0] == "100"
    assert float(found[-1][1]) < 0.05
    jobs[1].end()


@pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")
def test_only_loopback_is_used_and_a_rank_that_reads_alone_is_caught(launcher):
    script = launcher.script("""
        x = ty.shard(ty.arange(8.0), ty.Mesh({"data": 2}), ("data",))
        print("sum", ty.sum(x).item())
        while not os.path.exists("go"):
            time.sleep(0.05)
        mean = ty.mean(x)
        if rank == 0:
            print("mean", mean.item())
        print("gathered", x.tolist())
    """)
    # Neither JAX's own variables nor those of a scheduler or a proxy have any say.
    closed = f"127.0.0.1:{free_port()}"
    others = {"JAX_COORDINATOR_ADDRESS": closed, "grpc_proxy": f"http://{closed}", "no_proxy": ""}
    job = launcher.start("-n", 2, script, environment=ONE_DEVICE | others)
    job.wait_for("sum 28.0", 2)
    table = subprocess.run(["ss", "-Hantup"], capture_output=True, text=True, check=True).stdout
    owners = [f"pid={pid}," for pid in job.processes()]
    rows = [line.split() for line in table.splitlines() if any(each in line for each in owners)]
    assert [row[1] for row in rows].count("LISTEN") == 3
    assert {row[4].rpartition(":")[0] for row in rows} <= {"127.0.0.1", "[::ffff:127.0.0.1]"}
    (launcher.folder / "go").touch()
    assert re.search(r"rank 0 came to .* all-reduce .* at script.py:8", job.end(1).err)
    assert re.search(r"rank 1 came to .* all-gather .* at script.py:9", job.err)
    assert "mean" not in job.out


def test_a_checkpoint_moves_between_meshes_and_numbers_of_processes(launcher):
    script = launcher.script("""
        import numpy as np
        from tarry.transforms.checkpoints import pieces
        pieces.PIECE_BYTES, fetched, checksum = 64, [], pieces.checksum
        arrays = {
            "even": np.arange(256, dtype=np.float32).reshape(16, 16),
            "uneven": np.arange(15).reshape(5, 3) + 2**40,
            "thin": np.asarray([[1, -2, 3]], ty.int4.numpy),
        }
        if sys.argv[1] == "save":
            mesh = ty.Mesh({"a": 2, "b": 2})
            specs = [("a", None), ("b", "a"), (("a", "b"), None), (None, None)]
        else:
            mesh = ty.Mesh({"c": 4})
            specs = [(None, "c"), ("c", None), (None, None), (None, "c")]
        like = {k: [ty.shard(x, mesh, spec) for spec in specs] for k, x in arrays.items()}
        if sys.argv[1] == "save":
            ty.save_checkpoint("run", like)
            ty.save_checkpoint("one", like["even"][0])
        else:
            found = ty.load_checkpoint("run", like=like)
            for key, array in arrays.items():
                for x, model in zip(found[key], like[key]):
                    assert (x.sharding, x.dtype) == (model.sharding, model.dtype)
                    for shard in x.local_shards:
                        assert shard.data.tolist() == array[shard.index].tolist()
            pieces.checksum = lambda data: fetched.append(data.nbytes) or checksum(data)
            ty.load_checkpoint("one", like=like["even"][0])
            print("read", sum(fetched))
    """)
    launcher.start("-n", 2, script, "save", environment={"TARRY_XLA_CPU_DEVICES": "2"}).end()
    files = sorted((launcher.folder / "one").glob("*/*"))
    assert [sum(x.numpy().nbytes for x in ty.load(file).values()) for file in files] == [512, 512]
    for x in ty.load_checkpoint(launcher.folder / "run")["uneven"]:
        assert (x.device, x.tolist()) == (
            ty.Device("cpu"),
            (np.arange(15) + 2**40).reshape(5, 3).tolist(),
        )
    for processes in (1, 4):
        devices = {"TARRY_XLA_CPU_DEVICES": str(4 // processes)}
        job = launcher.start("-n", processes, script, "load", environment=devices).end()
        assert job.out.count(f"read {1024 // processes}\n") == processes


def test_values_cross_between_processes_and_disagreements_raise_on_all(launcher):
    script = launcher.script("""
        import numpy as np
        mesh = ty.Mesh({"data": 2, "model": 2})
        rows = np.arange(6).reshape(2, 3) + 6 * rank
        x = ty.shard(rows, mesh, ("data", "model"), minibatch=True)
        whole = np.arange(12).reshape(4, 3)
        assert x.tolist() == ty.unshard(x).tolist() == whole.tolist()
        assert (x.T @ x).tolist() == (whole.T @ whole).tolist()
        ty.save_checkpoint("run", [x.T, x[1:, ::2], x * 2])
        found = [each.tolist() for each in ty.load_checkpoint("run")]
        assert found == [each.tolist() for each in (whole.T, whole[1:, ::2], whole * 2)]
        weights = {key: ty.shard(np.zeros(3), mesh, ("model",)) for key in ("same", "own")}
        weights["own"] += np.full(3, rank)
        ty.save_checkpoint("diverged", weights)
        for mistake in [
            lambda: ty.shard(rows, mesh, (None, None)),
            lambda: ty.shard(rows[rank:], mesh, ("data", None), minibatch=True),
            lambda: ty.shard(rows, mesh, ("model", None), minibatch=True),
            lambda: ty.shard(whole, ty.Mesh({"data": 2}), ("data", None)),
            lambda: ty.load_checkpoint(["run", "none"][rank], like=[x.T], missing_ok=True),
        ]:
            try:
                mistake()
            except ty.TarryError as error:
                print("refused", error.message)
    """)
    job = launcher.start("-n", 2, script, environment={"TARRY_XLA_CPU_DEVICES": "2"}).end()
    assert re.findall(r"\[(.)\] .*script.py:.* the replicas of (.*) differ", job.err) == [
        ("0", "'own'")
    ]
    words = ["ty.random.seed", "same shape", "its own process", "use them all", "same checkpoint"]
    for rank in (0, 1):
        messages = [line for line in job.lines(rank) if line.startswith("refused")]
        assert len(messages) == len(words), messages
        assert all(map(str.__contains__, messages, words)), messages
