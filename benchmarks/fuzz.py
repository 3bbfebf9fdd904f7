"""Runs Schemathesis against a server of its own on a tiny model. No request may get a 5xx or leave a traceback.

Usage, in the checkout, after `pipx install schemathesis`: python -m benchmarks.fuzz
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from tests.text.vocabularies import write_model

from benchmarks.serving import server

GENERATING_ROUTES = {"/generate", "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"}
HOOKS = Path(__file__).with_name("fuzz_hooks.py").resolve()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schemathesis", default="schemathesis", help="The program.")
    parser.add_argument("--examples", default="200", help="Random cases for each route.")
    parser.add_argument("--phases", default="coverage,fuzzing")
    parser.add_argument("--seed", default="0")
    args = parser.parse_args()

    log = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LONGSTRIDE_CACHE"] = folder
        write_model(Path(folder))
        with server(folder, "--context-length=1024", "--threads=1", "--enable-log-requests", log=log) as (port, _):
            command = [
                args.schemathesis,
                "run",
                f"http://127.0.0.1:{port}/openapi.json",
                "--checks=not_a_server_error",
                "--continue-on-failure",
                "--suppress-health-check=all",
                f"--max-examples={args.examples}",
                f"--phases={args.phases}",
                f"--seed={args.seed}",
            ]
            result = subprocess.run(command, cwd=folder, env=os.environ | {"SCHEMATHESIS_HOOKS": str(HOOKS)})

    reached = Counter(re.findall(r"^Request \d+\.0 to (\S+):", "".join(log), re.MULTILINE))
    other_lines = [line for line in log if not line.startswith("Request ")]
    print("Requests that reached the model:", dict(reached))
    assert not any("Traceback" in line for line in other_lines), "".join(other_lines)
    assert result.returncode == 0, "Schemathesis found a fault"
    assert reached.keys() == GENERATING_ROUTES, "a route never reached the model"


if __name__ == "__main__":
    main()
