"""The `longstride` command."""

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from longstride.cli.api_keys import without_secrets
from longstride.config.refusals import OptionsError
from longstride.errors import LongstrideError
from longstride.platform.memory import is_out_of_memory, ulimit_advice
from longstride.server.signals import exit_on_sigterm


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. Whatever the user can mend is reported in one line for each cause."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("longstride").setLevel(logging.INFO)
    try:
        with exit_on_sigterm() if words[:1] == ["serve"] else nullcontext():
            return _run(words)
    except OptionsError as error:
        for message in error.messages:
            _report(message, 1)
        return 1
    except LongstrideError as error:
        return _report(str(error), 1)
    except KeyboardInterrupt:
        return 130
    except (MemoryError, ImportError, OSError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _report(f"ran out of memory ({error!r}); {ulimit_advice()}free some memory", 1)


def _run(arguments: list[str]) -> int:
    # Imported here so that Ctrl-C during the imports is quiet too.
    import typer

    from longstride.cli.commands import app

    try:
        return int(app(arguments or ["--help"], prog_name="longstride", standalone_mode=False) or 0)
    except typer.TyperException as error:
        return _report(f"{without_secrets(error.format_message(), arguments)} (see --help)", error.exit_code)


def _report(message: str, status: int) -> int:
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return status
