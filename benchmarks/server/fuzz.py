"""Runs Schemathesis against a server of its own, on a tiny model. No request may get a 5xx or leave a traceback.

pipx install schemathesis
python -m benchmarks.server.fuzz
"""

import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import run_tiny_server

GENERATING_ROUTES = {"/generate", "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"}
HOOKS_FILE = Path(__file__).with_name("fuzz_hooks.py").resolve()
FIRST_CHOICE_LINE = re.compile(r"^Request \d+\.0 to (\S+):", re.MULTILINE)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--schemathesis", default="schemathesis", help="the program")
    parser.add_argument("--examples", default="200", help="the random cases for each route")
    parser.add_argument("--phases", default="coverage,fuzzing")
    parser.add_argument("--seed", default="0")
    args = parser.parse_args()

    with (
        run_tiny_server("--context-length=2048", "--threads=1", "--enable-log-requests") as server,
        tempfile.TemporaryDirectory() as scratch_folder,
    ):
        command = [
            args.schemathesis,
            "run",
            f"{server.url}/openapi.json",
            "--checks=not_a_server_error",
            "--continue-on-failure",
            "--suppress-health-check=all",
            f"--max-examples={args.examples}",
            f"--phases={args.phases}",
            f"--seed={args.seed}",
        ]
        environment = os.environ | {"SCHEMATHESIS_HOOKS": str(HOOKS_FILE)}
        result = subprocess.run(command, cwd=scratch_folder, env=environment)

    counts_by_route = Counter(FIRST_CHOICE_LINE.findall("".join(server.log)))
    print("Requests that reached the model:", dict(counts_by_route))
    server.check_no_traceback()
    assert result.returncode == 0, "Schemathesis found a fault"
    assert set(counts_by_route) == GENERATING_ROUTES, "a route never reached the model"


if __name__ == "__main__":
    main()
