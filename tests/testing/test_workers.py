"""A call that raises, kills its process or hangs costs that call alone."""

import os
import signal
import time

import pytest

from fastattn.testing.workers import Lost, Workers

pytestmark = pytest.mark.slow


def call(trouble):
    if trouble == "raises":
        raise RuntimeError("an illegal memory access\nand advice")
    if trouble == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600 * (trouble == "hangs"))
    return os.getpid()


def results(workers, *troubles, timeout=600, **options):
    jobs = [(trouble,) for trouble in troubles]
    return [result for _, result in workers.map(call, jobs, timeout=timeout, **options)]


def has_ended(pid):
    return not os.path.exists(f"/proc/{pid}")


def test_each_trouble_costs_one_call_and_its_process():
    with Workers() as workers:
        first, again, raised, died, second = results(workers, "", "", "raises", "dies", "")
        assert first == again != second and has_ended(first)
        assert raised == Lost("RuntimeError: an illegal memory access")
        assert died == Lost("its process died with status -9")
        assert results(workers, "hangs", timeout=1) == [Lost("no result within 1 s", hung=True)]
        assert has_ended(second)


def test_a_new_process_for_each_call_and_none_left_at_the_deadline_or_the_end():
    with Workers() as workers:
        first, second = results(workers, "", "", reuse=False)
        (third,) = results(workers, "")
        assert len({first, second, third}) == 3 and has_ended(second) and not has_ended(third)
        assert results(workers, "hangs", "", deadline=time.monotonic() + 0.2) == []
        assert has_ended(third)
        (last,) = results(workers, "")
    assert has_ended(last)
