"""A CUDA stream on the first visible GPU, and the buffers that are copied on it."""

import ctypes
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver

from batchage.arrays import Array
from batchage.errors import BatchageError


@dataclass(frozen=True)
class Buffer:
    """Room for the largest batch, in pinned memory and on the GPU. It dies with its stream."""

    host: Array
    device: int


class Stream:
    def __init__(self) -> None:
        _call(driver.cuInit, 0)
        # The primary context is the one that TensorRT and torch use too.
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, 0))
        self.make_current()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._stream = _call(driver.cuStreamCreate, flags)
        self._buffers: list[Buffer] = []
        release = weakref.finalize(self, _release, self._context, self._stream, self._buffers)
        release.atexit = False  # TensorRT may hold the stream until the process ends

    @property
    def handle(self) -> int:
        return int(self._stream)

    def make_current(self) -> None:
        """CUDA keeps the current context for each thread."""
        _call(driver.cuCtxSetCurrent, self._context)

    def allocate(self, shape: tuple[int, ...]) -> Buffer:
        memory = ctypes.c_float * math.prod(shape)
        device = int(_call(driver.cuMemAlloc, ctypes.sizeof(memory)))
        pinned = memory.from_address(int(_call(driver.cuMemAllocHost, ctypes.sizeof(memory))))
        self._buffers.append(Buffer(np.ctypeslib.as_array(pinned).reshape(shape), device))
        return self._buffers[-1]

    def upload(self, buffer: Buffer, count: int) -> None:
        host = buffer.host[:count]
        _call(driver.cuMemcpyHtoDAsync, buffer.device, host.ctypes.data, host.nbytes, self._stream)

    def download(self, buffer: Buffer, count: int) -> None:
        host = buffer.host[:count]
        _call(driver.cuMemcpyDtoHAsync, host.ctypes.data, buffer.device, host.nbytes, self._stream)

    def wait(self) -> None:
        _call(driver.cuStreamSynchronize, self._stream)


def _release(context: Any, stream: Any, buffers: list[Buffer]) -> None:
    """Unchecked: after a fault on the GPU all of these fail, and that fault has been reported."""
    driver.cuCtxSetCurrent(context)
    driver.cuStreamSynchronize(stream)
    for buffer in buffers:
        driver.cuMemFree(buffer.device)
        driver.cuMemFreeHost(buffer.host.ctypes.data)
    driver.cuStreamDestroy(stream)


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # the driver, or this function of it, is missing
        raise BatchageError(f"CUDA is not usable: {error} Use --backend cpu.") from None
    if status != driver.CUresult.CUDA_SUCCESS:
        advice = (
            "Free the GPU's memory or lower --workers"
            if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            else "Check the GPU and its driver with nvidia-smi"
        )
        raise BatchageError(
            f"{function.__name__} failed with {status.name}. {advice}, or use --backend cpu."
        )
    return results[0] if results else None
