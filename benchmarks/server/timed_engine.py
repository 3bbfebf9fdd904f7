"""The engine's process, with the end of each step timed. At exit it writes the times to the file in `STEP_TIMES`."""

import json
import os
import sys
import time
from pathlib import Path

from longstride.engine.protocol import EngineOutput
from longstride.engine_process.busy_loop import BusyLoop
from longstride.engine_process.main import main


def run() -> int:
    step_times = []  # on the monotonic clock, which all of a host's processes share
    report = BusyLoop._report

    def timed_report(loop: BusyLoop, outputs: list[EngineOutput]) -> None:
        if outputs:
            step_times.append(time.monotonic())
        report(loop, outputs)

    BusyLoop._report = timed_report  # type: ignore[method-assign, assignment]
    status = main()
    Path(os.environ["STEP_TIMES"]).write_text(json.dumps(step_times))
    return status


if __name__ == "__main__":
    sys.exit(run())
