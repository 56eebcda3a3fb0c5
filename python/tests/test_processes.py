"""Failures, exits, forks and launchers."""

import multiprocessing
import os
import re
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import COMMAND, job, launch, run

import nearwire

REPOSITORY = Path(__file__).parents[2]

FAILING = """
import nearwire, numpy, os, sys, threading
ep = nearwire.Endpoint()
ep.barrier()
if ep.rank == 1:
    ep.start_send(2, 7, numpy.ones(1 << 20))
    {failure}
try:
    ep.recv(None, 0, bytearray())
except nearwire.PeerFailed as error:
    assert f"rank 1 on {{error.host}}" in str(error) and ep.failures()[0].rank == 1
    sys.stdout.write(f"{{error.rank}} {{error.host}} {{ep.shrink().members}}\\n")
"""


@pytest.mark.parametrize(
    "failure",
    [
        "1 / 0",
        "threading.Thread(target=ep.probe, args=(0, 5)).start(); 1 / 0",
        "sys.excepthook = sys.__excepthook__; 1 / 0",
        "with ep: sys.exit(3)",
        "os._exit(3)",
    ],
)
def test_a_failure_on_one_rank_is_an_error_on_the_others(failure):
    done = launch(3, "-c", FAILING.format(failure=failure))
    assert done.stdout == f"1 {socket.gethostname()} [0, 2]\n" * 2, done.stderr
    assert done.returncode == (1 if "1 / 0" in failure else 3)


def test_exit_without_close_delivers_sends_despite_a_waiting_daemon():
    program = """
import nearwire, numpy, threading
ep = nearwire.Endpoint()
if ep.rank == 0:
    threading.Thread(target=ep.probe, daemon=True).start()
    ep.start_send(1, 0, numpy.ones(1 << 20))
else:
    print(ep.recv_view(0, 0).sum())
    try:
        ep.probe(0)
    except nearwire.PeerClosed as error:
        print(error.rank)
"""
    done = launch(2, "-c", program)
    assert (done.returncode, done.stdout) == (0, "1048576.0\n0\n"), done.stderr


@job(2, nodes=(1, 2))
def test_forked_children_do_no_harm(ep):
    peer, loan = 1 - ep.rank, ep.loan(100)
    loan[:] = 3
    request = ep.start_recv_pickled(peer)

    def child():
        for call in ep.barrier, request.wait, nearwire.Endpoint:
            with pytest.raises(nearwire.Forked):
                call()
        assert loan.sum() == 300
        ep.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(abs, [-1]) == [1]
    if os.fork() == 0:
        sys.exit()
    os.wait()
    ep.send_pickled(peer, 0, "alive")
    ep.send_loan(peer, 1, loan)
    assert request.wait() == "alive" and np.sum(ep.recv_view(peer, 1)) == 300


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("NEARWIRE_LOAN_POOL", "plenty")
    with pytest.raises(nearwire.StartupFailed, match="NEARWIRE_LOAN_POOL"):
        nearwire.Endpoint()


def test_the_command_checks_and_starts_itself_to_measure():
    assert run(COMMAND, "run", "-n", "2", "--", COMMAND, "check").stdout.startswith("ok: 2 ranks")
    done = run(COMMAND, "bench", "--only", "latency_8", "--tsv")
    assert done.returncode == 0, done.stderr
    assert run(COMMAND, "run", "-n", "1", "--", "sh", "-c", "exit 7").returncode == 7
    assert run(COMMAND, "frobnicate").returncode == 2


def test_the_example_agrees_with_one_rank():
    outputs = [launch(ranks, REPOSITORY / "python/examples/heat.py") for ranks in (1, 3)]
    assert outputs[0].stdout == outputs[1].stdout != "", outputs[1].stderr


def first_in_manual(language):
    manual = (REPOSITORY / "docs/python.md").read_text()
    return re.search(f"```{language}\n(.*?)```", manual, re.S)[1]


def test_the_manuals_first_program_runs_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("first.py").write_text(first_in_manual("python"))
    _install, command = first_in_manual("sh").splitlines()
    done = run("sh", "-c", command, PATH=f"{Path(COMMAND).parent}:{os.environ['PATH']}")
    assert (done.returncode, done.stdout) == (0, first_in_manual("text")), done.stderr


@pytest.mark.parametrize(
    "launcher",
    [
        ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "3"],
        [REPOSITORY / "scripts/with-slurm", "srun", "--mpi=pmi2", "-n", "3"],
    ],
    ids=["mpirun", "srun"],
)
def test_the_manuals_first_program_prints_what_the_manual_says(launcher):
    program, output = first_in_manual("python"), first_in_manual("text")
    done = run(*launcher, sys.executable, "-c", program)
    assert (done.returncode, done.stdout) == (0, output), done.stderr


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("failure", ["os._exit(3)", "1 / 0"])
def test_a_forked_child_does_not_hide_its_parents_death(nodes, failure, tmp_path):
    program = f"""
import nearwire, os, pathlib, time
ep, seen = nearwire.Endpoint(), pathlib.Path("{tmp_path}/seen")
ep.barrier()
if ep.rank == 1:
    if os.fork() == 0:
        while not seen.exists():
            time.sleep(0.01)
        os._exit(0)
    {failure}
try:
    ep.probe(1)
except nearwire.PeerFailed as error:
    print(error.rank)
seen.touch()
"""
    done = launch(2, "-c", program, nodes=nodes)
    assert done.stdout == "1\n", done.stderr
