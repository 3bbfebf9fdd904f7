"""Ops that may run beside the rest of a step."""

from typing import Generic, TypeVar

Result = TypeVar("Result")


class Branch(Generic[Result]):
    """What `Kernels.fork` returns. This class itself stands for ops that ran in line."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def join(self) -> Result:
        """Makes the caller's later ops wait for the branch's, and returns its result. It may be called again."""
        return self._result
