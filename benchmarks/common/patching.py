"""Replaces a part of the engine for the length of a `with` block.

These take the function itself and not its name, so that a type checker and a rename both see the use.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import MethodType, ModuleType
from typing import Any
from unittest.mock import patch

Function = Callable[..., Any]


def replace_method(method: Function, replacement: Function) -> AbstractContextManager[object]:
    """Replaces a bound method on its one object. The replacement gets no `self`."""
    assert isinstance(method, MethodType)
    return patch.object(method.__self__, method.__name__, replacement)


def replace_function(caller: ModuleType, function: Function, replacement: Function) -> AbstractContextManager[object]:
    """Replaces a function for the calls that one module makes."""
    return patch.object(caller, function.__name__, replacement)
