"""Loads and launches compiled kernels, and encodes TMA's tensor maps, through CUDA's driver API."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from longstride.kernels.hopper.compiler import KernelSpec, compile_kernel
from longstride.kernels.triton.launch import Gpu
from longstride.platform.cuda_driver import check_driver_call

K_BLOCK_BYTES = 128  # of a row, the span of the swizzle
_TENSOR_MAP_BYTES = 128
NO_TENSOR_MAP = bytes(_TENSOR_MAP_BYTES)

_ELEMENT_TYPES = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    4: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}

_started_specs: set[KernelSpec] = set()


def plain_map(matrix: Tensor, box_rows: int, box_columns: int) -> bytes:
    """A tensor map whose boxes arrive as they are. What lies outside the matrix reads as zeros."""
    num_rows, num_columns = matrix.shape
    row_bytes = matrix.stride(0) * matrix.itemsize
    swizzle = driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE
    return _encode(matrix, matrix.itemsize, (num_columns, num_rows), (row_bytes,), (box_columns, box_rows), swizzle)


def swizzled_map(matrix: Tensor, box_rows: int, box_k_blocks: int) -> bytes:
    """A tensor map whose boxes arrive as wgmma reads them: [k-blocks, rows, 128 bytes], swizzled."""
    num_rows, num_columns = matrix.shape
    shape = (K_BLOCK_BYTES, num_rows, num_columns * matrix.itemsize // K_BLOCK_BYTES)
    strides = (matrix.stride(0) * matrix.itemsize, K_BLOCK_BYTES)
    swizzle = driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B
    return _encode(matrix, 1, shape, strides, (K_BLOCK_BYTES, box_rows, box_k_blocks), swizzle)


def pack_pointers(*tensors: Tensor | None) -> bytes:
    """Packs consecutive pointers of a kernel's argument. None is null."""
    return b"".join(struct.pack("P", 0 if tensor is None else tensor.data_ptr()) for tensor in tensors)


def padded_rows_map(matrices: Tensor, box_rows: int) -> bytes:
    """A tensor map of [matrices, rows, columns], whose boxes are one swizzled k-block. Zeros pad a row's last one."""
    num_matrices, num_rows, num_columns = matrices.shape
    shape = (num_columns * matrices.itemsize, num_rows, num_matrices)
    strides = (matrices.stride(1) * matrices.itemsize, matrices.stride(0) * matrices.itemsize)
    swizzle = driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B
    return _encode(matrices, 1, shape, strides, (K_BLOCK_BYTES, box_rows, 1), swizzle)


def launch(gpu: Gpu, spec: KernelSpec, num_blocks: int, arguments: Sequence[bytes]) -> None:
    """Launches on PyTorch's current stream, with PDL. Each argument is given as its bytes."""
    if gpu.is_compile_only:
        _start_compiling(gpu, spec)
        return
    function = _load(spec, gpu.cuda_index)

    config = driver.CUlaunchConfig()
    config.gridDimX = num_blocks
    config.blockDimX = spec.num_threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = spec.shared_bytes
    config.hStream = driver.CUstream(torch.cuda.current_stream(gpu.cuda_index).cuda_stream)
    attributes = _launch_attributes(spec.cluster_size)
    config.attrs = attributes
    config.numAttrs = len(attributes)

    pointers = (ctypes.c_char_p * len(arguments))(*arguments)
    check_driver_call(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))


def _start_compiling(gpu: Gpu, spec: KernelSpec) -> None:
    if spec not in _started_specs:  # every layer asks for the same few
        _started_specs.add(spec)
        gpu.compile_in_background(partial(compile_kernel, spec))


@cache
def _load(spec: KernelSpec, device_index: int) -> Any:
    with torch.cuda.device(device_index):
        module = check_driver_call(driver.cuModuleLoadData(compile_kernel(spec)))
        function = check_driver_call(driver.cuModuleGetFunction(module, spec.name.encode()))
        shared_limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check_driver_call(driver.cuFuncSetAttribute(function, shared_limit, spec.shared_bytes))
    return function


def _launch_attributes(cluster_size: int) -> list[Any]:
    pdl = driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    if cluster_size == 1:
        return [pdl]

    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = cluster_size
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    return [pdl, cluster]


def _encode(
    tensor: Tensor, element_bytes: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: Any
) -> bytes:
    """Dimensions are listed innermost first, and the strides, in bytes, leave out the first."""
    result = driver.cuTensorMapEncodeTiled(
        _ELEMENT_TYPES[element_bytes],
        len(shape),
        tensor.data_ptr(),
        [driver.cuuint64_t(size) for size in shape],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1) for _ in shape],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    tensor_map = check_driver_call(result)
    return ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP_BYTES)
