"""Real processes, with no need of JAX."""

import os
import signal
import subprocess

import pytest

from tests.support.launching import wait_until

# Both ignore the polite signals and have a child. Rank 1 is also stopped, and so runs no code.
STUBBORN = """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    subprocess.Popen(["sleep", "1000"])
    print("ready")
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(1000)
"""


def test_a_script_runs_as_under_python_and_knows_its_place(launcher):
    (launcher.folder / "sibling.py").write_text("word = 'found'")
    script = launcher.script("""
        import atexit, sibling
        atexit.register(lambda: print(sys.modules["__main__"].rank, file=sys.stderr))
        print(__name__, sibling.word, sys.argv[1:], ty.process_rank(), ty.process_count())
        print(repr(sys.stdin.read()), processes.exchange("a test", rank * 10))
        if (child := os.fork()) == 0:
            try:
                processes.exchange("a test", None)
            except ty.EvaluationError as error:
                sys.exit(error.message[:25])
        os.waitpid(child, 0)
        os.write(1, b"not UTF-8: \\xff, and no line break")
    """)
    (launcher.folder / "input").write_text("typed")
    with open(launcher.folder / "input") as stdin:
        job = launcher.start("-n", 2, script, "-n", "a b", "--", "--help", stdin=stdin).end()
    for rank, typed in enumerate(["'typed'", "''"]):
        assert job.lines(rank) == [
            f"__main__ found ['-n', 'a b', '--', '--help'] {rank} 2",
            f"{typed} [0, 10]",
            "not UTF-8: \ufffd, and no line break",
        ]
        assert f"[{rank}] {rank}\n" in job.err
        assert f"[{rank}] this is a child of rank {rank}\n" in job.err


def test_an_exception_stops_all(launcher):
    script = launcher.script("""
        import atexit
        subprocess.Popen(["sleep", "1000"])
        processes.exchange("a test", None)
        if rank == 1:
            atexit.register(print, "cleaned up")
            raise ValueError("no good")
        time.sleep(1000)
    """)
    job = launcher.start("-n", 2, script).end(1)
    assert job.err.splitlines()[1].endswith('script.py", line 7, in <module>')
    assert job.err.endswith("ValueError: no good\ntarry: error: rank 1 failed with exit status 1\n")
    assert job.lines(1) == ["cleaned up"]


def test_killing_the_launcher_leaves_nothing(launcher):
    job = launcher.start("-n", 2, launcher.script(STUBBORN), start_new_session=True)
    job.wait_for("ready", 2)
    assert len(job.processes()) == 6
    os.killpg(job.process.pid, signal.SIGKILL)
    job.end(-signal.SIGKILL)


@pytest.mark.slow
def test_terminating_the_launcher_leaves_nothing(launcher):
    job = launcher.start("-n", 2, launcher.script(STUBBORN))
    job.wait_for("ready", 2)
    job.process.terminate()
    assert job.end(143).err == "tarry: error: stopped by SIGTERM\n"


@pytest.mark.slow
def test_an_interrupt_lets_the_scripts_clean_up(launcher):
    script = launcher.script("""
        try:
            print("ready")
            time.sleep(1000)
        finally:
            print("cleaned up")
    """)
    job = launcher.start("-n", 2, script)
    job.wait_for("ready", 2)
    job.process.send_signal(signal.SIGINT)
    assert job.end(130).out.count("cleaned up") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, ["rank 1 was killed by SIGKILL"]),
        ("os._exit(3)", 3, ["rank 1 failed with exit status 3"]),
        ("sys.exit()", 1, ["rank 1 finished without coming to a sum"]),
        ("processes.arrive('a gather')", 1, ["rank 1 came to a gather at script.py:4"]),
        ("os.kill(os.getpid(), signal.SIGSTOP)", 124, ["rank 1 is stopped"]),
        ("threading.Event().wait()", 124, ["waiting at script.py:5", "rank 1 is at script.py:4"]),
    ],
)
def test_a_fault_names_its_rank(launcher, fault, status, words):
    script = launcher.script(f"""
        for step in range(4):
            if rank == 1 and step == 2:
                {fault}
            processes.arrive("a sum")
        processes.exchange("the end", None)
    """)
    job = launcher.start("-n", 2, "--timeout", 6 if status == 124 else 600, script).end(status)
    assert [each for each in words if each not in job.err] == [], job.err


@pytest.mark.slow
def test_a_reader_that_goes_away_ends_the_job(launcher):
    script = launcher.script("\nwhile True: print('y' * 100)")
    job = launcher.start("-n", 2, script, stdout=subprocess.PIPE)
    assert job.process.stdout.readline()[4:] == b"y" * 100 + b"\n"
    job.process.stdout.close()
    job.end(141)


@pytest.mark.slow
def test_a_reader_that_does_not_read_holds_up_no_watching(launcher):
    script = launcher.script("""
        processes.exchange("a test", None)
        while rank == 0:
            print("y" * 100)
        time.sleep(1)
        open("failing", "w").close()
        sys.exit(5)
    """)
    job = launcher.start("-n", 2, script, stdout=subprocess.PIPE)
    wait_until((launcher.folder / "failing").exists)
    wait_until(lambda: job.processes() == [job.process.pid])
    job.process.communicate()
    job.end(5)
