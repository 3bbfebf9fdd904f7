"""Maps weight files, and turns a change to one that is in use into an error that names it."""

import ctypes
import mmap
import os
import signal
import sys
import weakref
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longstride.errors import LongstrideError

_SA_SIGINFO = 4
_MAP_FIXED = 0x10


class _Version(NamedTuple):
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Version":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class WeightFile:
    """A file as it was when its header was read.

    The system sets a file's modification time before it changes a byte. So what was read before a `check` that passes
    is the original.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.faulted = False  # whether a page could not be read, and zeros took its place
        self.descriptor: int | None = None  # held once a part stays mapped, after which the name may go to another file
        self._version = _Version.of(path.stat())

    def map(self, offset: int, length: int) -> mmap.mmap:
        """A private copy of a part, for as long as loading needs it."""
        return self._map(offset, length, mmap.ACCESS_COPY)

    def map_table(self, offset: int, length: int) -> mmap.mmap:
        """A read-only part that stays mapped while serving. It reserves no memory, and is not read ahead."""
        pages = self._map(offset, length, mmap.ACCESS_READ)
        pages.madvise(mmap.MADV_RANDOM)
        if self.descriptor is None:
            self.descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self.descriptor)
        if sys.platform == "linux":
            _bus_errors().guard(pages, self)
        return pages

    def check(self) -> None:
        """Raises if the file has changed, or a page of it could not be read."""
        try:
            self._compare(os.stat(self.path if self.descriptor is None else self.descriptor))
        except OSError as error:
            raise self._error(f"can no longer be read ({error.strerror})") from None
        if self.faulted:
            raise self._error("can no longer be read")

    def _map(self, offset: int, length: int, access: int) -> mmap.mmap:
        self.check()
        with self.path.open("rb", buffering=0) as file:
            self._compare(os.fstat(file.fileno()))
            return mmap.mmap(file.fileno(), length, access=access, offset=offset)

    def _compare(self, status: os.stat_result) -> None:
        if _Version.of(status) != self._version:
            raise self._error("was overwritten or truncated while in use")

    def _error(self, problem: str) -> LongstrideError:
        return LongstrideError(f"{self.path} {problem}; make sure that it is whole, and start again")


class _SignalInfo(ctypes.Structure):
    """The start of Linux's siginfo_t."""

    _fields_ = (("number", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    """Linux's struct sigaction."""

    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Table(NamedTuple):
    start: int
    length: int
    file: WeightFile


class _BusErrors:
    """Handles SIGBUS, which a thread gets when it reads a mapped page that the file no longer has.

    The table is replaced by zeros so that the step can end, and `WeightFile.check` then fails it. The `signal` module
    cannot do this, since the read is retried before its handlers run. Python may run in this handler because the
    signal comes from a plain load in a kernel, whose thread holds no lock.
    """

    def __init__(self) -> None:
        self._tables: weakref.WeakKeyDictionary[mmap.mmap, _Table] = weakref.WeakKeyDictionary()
        self._libc = ctypes.CDLL(None)
        self._libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
        self._libc.mmap.restype = ctypes.c_size_t
        self._action = _SignalAction(handler=_Handler(self._handle), flags=_SA_SIGINFO)
        self._previous = _SignalAction()
        self._libc.sigaction(signal.SIGBUS, ctypes.byref(self._action), ctypes.byref(self._previous))

    def guard(self, pages: mmap.mmap, file: WeightFile) -> None:
        start = np.frombuffer(pages, np.uint8).ctypes.data
        self._tables[pages] = _Table(start, len(pages), file)

    def _handle(self, number: int, info: "ctypes._Pointer[_SignalInfo]", context: int) -> None:
        address = info.contents.address
        for table in list(self._tables.values()):
            if table.start <= address < table.start + table.length and self._replace_with_zeros(table):
                return
        # Any other bus error ends the process as it would have.
        self._libc.sigaction(number, ctypes.byref(self._previous), None)
        signal.raise_signal(number)

    def _replace_with_zeros(self, table: _Table) -> bool:
        table.file.faulted = True
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        address: int = self._libc.mmap(table.start, table.length, mmap.PROT_READ, flags, -1, 0)
        return address == table.start


_bus_errors = cache(_BusErrors)
