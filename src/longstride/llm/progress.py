"""The progress bar of a call to `LLM`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

REFRESHES_PER_SECOND = 2  # each takes the GIL from the engine


@contextmanager
def progress_bar(num_outputs: int, *, is_wanted: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that counts a finished output. The bar shows only on a terminal, and is erased at the end."""
    console = Console(stderr=True)
    if not is_wanted or not console.is_terminal:
        yield lambda: None
        return

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        refresh_per_second=REFRESHES_PER_SECOND,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task("Generating", total=num_outputs)
        yield partial(progress.advance, task)
