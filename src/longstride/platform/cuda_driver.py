"""Calls to CUDA's driver API, above all for memory that other processes on the host can map (CUDA IPC).

Every function works on the calling thread's current GPU.
"""

import ctypes
from typing import Any

from cuda.bindings import driver

from longstride.errors import LongstrideError

HANDLE_BYTES = 64


def check_driver_call(result: tuple[Any, ...]) -> Any:
    """Returns a driver call's value, if it has one."""
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise LongstrideError(f"the CUDA driver reported {status.name}")
    return values[0] if values else None


def current_context() -> Any:
    return check_driver_call(driver.cuCtxGetCurrent())


def set_context(context: Any) -> None:
    """Makes another thread's GPU current. A new thread has none, and can free nothing."""
    driver.cuCtxSetCurrent(context)


def allocate_zeros(num_bytes: int) -> int:
    """Returns the address of an allocation of its own. torch's allocator may hand out memory that has no handle."""
    address = int(check_driver_call(driver.cuMemAlloc(num_bytes)))
    check_driver_call(driver.cuMemsetD8(address, 0, num_bytes))
    check_driver_call(driver.cuCtxSynchronize())
    return address


def free(address: int) -> None:
    driver.cuMemFree(address)


def export_handle(address: int) -> bytes:
    handle = check_driver_call(driver.cuIpcGetMemHandle(address))
    return ctypes.string_at(handle.getPtr(), HANDLE_BYTES)


def open_handle(handle_bytes: bytes) -> int:
    """Maps another process's allocation, and returns its address here. It fails if this GPU cannot reach that one."""
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), handle_bytes, HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
    return int(check_driver_call(driver.cuIpcOpenMemHandle(handle, flags)))


def close_handle(address: int) -> None:
    driver.cuIpcCloseMemHandle(address)
