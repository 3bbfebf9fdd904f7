"""The `longstride` command. app.py lists its commands, and commands/ has a file for each."""

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from longstride.cli.secrets import redact_secrets
from longstride.config.error_collector import OptionsError
from longstride.errors import LongstrideError
from longstride.platform.logs import configure_logging
from longstride.platform.memory import is_out_of_memory, ulimit_advice
from longstride.server.signals import exit_on_sigterm

_EXIT_FAILURE = 1
_EXIT_INTERRUPTED = 130  # a shell's status for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Each error that the user can fix is reported in one line."""
    argv = list(sys.argv[1:] if argv is None else argv)
    configure_logging()
    logging.getLogger("longstride").setLevel(logging.INFO)

    is_server = argv[:1] == ["serve"]
    try:
        with exit_on_sigterm() if is_server else nullcontext():
            return _run_command(argv)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except OptionsError as error:
        for message in error.messages:
            _print_error(message)
    except LongstrideError as error:
        _print_error(str(error))
    except (MemoryError, ImportError, OSError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _print_error(f"ran out of memory ({error!r}); {ulimit_advice()}free some memory")
    return _EXIT_FAILURE


def _run_command(argv: list[str]) -> int:
    # These are imported here so that Ctrl-C or SIGTERM during the imports is quiet too.
    import typer

    from longstride.cli.app import app

    try:
        status = app(argv or ["--help"], prog_name="longstride", standalone_mode=False)
    except typer.TyperException as error:
        message = redact_secrets(error.format_message(), argv)
        _print_error(f"{message} (see --help)")
        return error.exit_code
    return int(status or 0)


def _print_error(message: str) -> None:
    one_line = " ".join(message.splitlines())
    print("error:", one_line, file=sys.stderr)
