"""A job that hangs does not keep Python from exiting, and the others still run."""

import subprocess
import sys
import threading

import pytest

from longstride.platform.daemon_executor import DaemonExecutor

SCRIPT = """
import threading, time
from longstride.platform.daemon_executor import DaemonExecutor

hung = DaemonExecutor(1, "hung", hung_seconds=0.1)
hung.submit(threading.Event().wait)
slow = DaemonExecutor(1, "slow", hung_seconds=60)
slow.submit(time.sleep, 0.3)
slow.submit(print, "written")
"""


def test_exit_waits_for_slow_jobs_and_not_for_a_hung_one():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60, check=True)
    assert process.stdout == "written\n"


def test_threads_end_after_the_jobs_that_are_queued():
    executor = DaemonExecutor(3, "ending", hung_seconds=60)
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("ending")]
    results = [executor.submit(divmod, 7, divisor) for divisor in (2, 0)]
    executor.shutdown()
    for thread in threads:
        thread.join(20)

    assert [thread.is_alive() for thread in threads] == [False] * 3
    assert results[0].result(0) == (3, 1)
    assert isinstance(results[1].exception(0), ZeroDivisionError)
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(print)
