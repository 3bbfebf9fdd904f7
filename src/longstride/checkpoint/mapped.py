"""Memory-maps weight files, and turns a change to a file that is in use into an error that names it."""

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

# Linux's values, which Python does not export.
_SA_SIGINFO = 4
_MAP_FIXED = 0x10


class _FileVersion(NamedTuple):
    inode: int
    size: int
    mtime_ns: int

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> "_FileVersion":
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns)


class WeightFile:
    """Maps parts of a file, and checks that the file is still as it was when its header was read.

    The kernel sets a file's modification time before it changes a byte. So if `check` passes, everything that was
    read before it came from the original file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_faulted = False  # whether a page could not be read, and zeros took its place
        self._version = _FileVersion.from_stat(path.stat())
        # Opened once a table is mapped. From then on the path may be given to another file without harm.
        self._fd: int | None = None

    @property
    def has_mapped_table(self) -> bool:
        return self._fd is not None

    def map(self, offset: int, length: int) -> mmap.mmap:
        """Maps a part copy-on-write, for as long as loading needs it."""
        return self._map(offset, length, mmap.ACCESS_COPY)

    def map_table(self, offset: int, length: int) -> mmap.mmap:
        """Maps a part read-only, for random access while serving. It reserves no memory, and is not read ahead."""
        mapping = self._map(offset, length, mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)
        if self._fd is None:
            self._fd = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._fd)
        if sys.platform == "linux":
            _sigbus_handler().guard(mapping, self)
        return mapping

    def check(self) -> None:
        """Raises if the file has changed, or if a page of it could not be read."""
        try:
            stat = os.stat(self.path if self._fd is None else self._fd)
        except OSError as error:
            raise self._error(f"can no longer be read ({error.strerror})") from None
        self._check_version(stat)
        if self.has_faulted:
            raise self._error("can no longer be read")

    def _map(self, offset: int, length: int, access: int) -> mmap.mmap:
        self.check()
        with self.path.open("rb", buffering=0) as file:
            self._check_version(os.fstat(file.fileno()))
            return mmap.mmap(file.fileno(), length, access=access, offset=offset)

    def _check_version(self, stat: os.stat_result) -> None:
        if _FileVersion.from_stat(stat) != self._version:
            raise self._error("was overwritten or truncated while in use")

    def _error(self, problem: str) -> LongstrideError:
        return LongstrideError(f"{self.path} {problem}; make sure that it is whole, and start again")


class _SigInfo(ctypes.Structure):
    """The first fields of Linux's siginfo_t."""

    _fields_ = (
        ("si_signo", ctypes.c_int),
        ("si_errno", ctypes.c_int),
        ("si_code", ctypes.c_int),
        ("si_addr", ctypes.c_size_t),
    )


_SignalHandler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SigInfo), ctypes.c_void_p)


class _SigAction(ctypes.Structure):
    """Linux's struct sigaction."""

    _fields_ = (
        ("sa_sigaction", _SignalHandler),
        ("sa_mask", ctypes.c_uint64 * 16),
        ("sa_flags", ctypes.c_int),
        ("sa_restorer", ctypes.c_void_p),
    )


class _GuardedTable(NamedTuple):
    addresses: range
    file: WeightFile


class _SigbusHandler:
    """Handles the SIGBUS that a thread gets when it reads a mapped page that the file no longer has.

    The table is replaced by zeros so that the step can finish, and `WeightFile.check` then fails the step. The `signal`
    module cannot do this, because the read is retried before its handlers run. It is safe to run Python in this
    handler: the signal comes from a plain load in a kernel, whose thread holds no lock.
    """

    def __init__(self) -> None:
        self._tables: weakref.WeakKeyDictionary[mmap.mmap, _GuardedTable] = weakref.WeakKeyDictionary()

        self._libc = ctypes.CDLL(None)
        self._libc.mmap.argtypes = (
            ctypes.c_size_t,  # address
            ctypes.c_size_t,  # length
            ctypes.c_int,  # protection
            ctypes.c_int,  # flags
            ctypes.c_int,  # file descriptor
            ctypes.c_int64,  # offset
        )
        self._libc.mmap.restype = ctypes.c_size_t

        self._action = _SigAction(sa_sigaction=_SignalHandler(self._handle), sa_flags=_SA_SIGINFO)
        self._previous_action = _SigAction()
        self._libc.sigaction(signal.SIGBUS, ctypes.byref(self._action), ctypes.byref(self._previous_action))

    def guard(self, mapping: mmap.mmap, file: WeightFile) -> None:
        start = np.frombuffer(mapping, np.uint8).ctypes.data
        addresses = range(start, start + len(mapping))
        self._tables[mapping] = _GuardedTable(addresses, file)

    def _handle(self, signum: int, info: "ctypes._Pointer[_SigInfo]", context: int) -> None:
        fault_address = info.contents.si_addr
        for table in list(self._tables.values()):
            if fault_address not in table.addresses:
                continue
            table.file.has_faulted = True
            was_replaced = self._replace_with_zeros(table.addresses)
            if was_replaced:
                return

        # Any other bus error ends the process, as it would without this handler.
        self._libc.sigaction(signum, ctypes.byref(self._previous_action), None)
        signal.raise_signal(signum)

    def _replace_with_zeros(self, addresses: range) -> bool:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        address: int = self._libc.mmap(addresses.start, len(addresses), mmap.PROT_READ, flags, -1, 0)
        return address == addresses.start


@cache
def _sigbus_handler() -> _SigbusHandler:
    """Installs the process's one handler on first use."""
    return _SigbusHandler()
