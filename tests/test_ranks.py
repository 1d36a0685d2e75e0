"""The launcher reports every way in which a rank can fail, and leaves no process behind."""

import contextlib
import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.ranks import Died, Pool, on_ranks, run_python, run_ranks, start_python

FAULTS = [("raise", "(?s)rank 1.*planted"), ("die", "rank 1 died|1: 3"), ("hang", r"1\] of 2 hang|when stopped: .*1\]")]


def add_up(value):
    total = torch.tensor(value + dist.get_rank())
    dist.all_reduce(total)
    return os.getpid(), total


def fail_on_rank_1(fault):
    dist.barrier()
    if dist.get_rank() == 1:
        assert fault != "raise", "planted"
        if fault == "die":
            os._exit(3)
        time.sleep(600)


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_a_fault_on_one_rank_fails_the_test(fault, message):
    with pytest.raises(AssertionError, match=message):
        run_ranks(2, fail_on_rank_1, fault, limit_s=1 if fault == "hang" else 120)


def test_a_rank_that_may_die_gives_no_result():
    survivor, lost = run_ranks(2, fail_on_rank_1, "die", may_die=[1])
    assert survivor is None and isinstance(lost, Died)


@on_ranks(3)
def test_no_rank_goes_on_before_all_have_made_a_group(tmp_path):
    if dist.get_rank() == 1:
        time.sleep(0.3)
        (tmp_path / "arrived").touch()
    dist.new_group([1, 2])
    assert (tmp_path / "arrived").exists()


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_a_pool_keeps_its_ranks_until_one_fails(fault, message):
    with contextlib.closing(Pool(2)) as pool:
        pids, totals = zip(*pool.run(add_up, 1), strict=True)
        assert totals == (3, 3) and pool.run(add_up, value=2) == [(pid, 5) for pid in pids]
        with pytest.raises(AssertionError, match=message):
            pool.run(fail_on_rank_1, fault, limit_s=1 if fault == "hang" else 120)
        assert not any(map(psutil.pid_exists, pids))
        assert [total for _, total in pool.run(add_up, 3)] == [7, 7]


def test_a_command_that_fails_shows_its_output():
    with pytest.raises(AssertionError, match="exit status 1\nplanted"):
        run_python("-c", "import os; raise SystemExit(os.environ['WORD'])", env={"WORD": "planted"})


def test_a_command_that_overruns_fails_the_test():
    with pytest.raises(AssertionError, match=r"still running after 0\.2 s"):
        run_python("-c", "import time; time.sleep(600)", limit_s=0.2)


def test_a_command_ends_with_its_descendants():
    program = "import subprocess as s; p = s.Popen(['sleep', '600'], start_new_session=True); print(p.pid); p.wait()"
    with start_python("-u", "-c", program) as job:
        child = psutil.Process(int(job.stdout.readline()))
    psutil.wait_procs([child], timeout=5)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
