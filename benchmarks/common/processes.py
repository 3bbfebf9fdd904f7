"""Runs a measurement in a process of its own, which frees all its memory when it ends."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def new_worker() -> ProcessPoolExecutor:
    """Returns an executor with one new interpreter. Neither CUDA nor a thread pool would survive a fork."""
    return ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn"))


def run_in_new_process(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    with new_worker() as worker:
        return worker.submit(function, *args, **kwargs).result()
