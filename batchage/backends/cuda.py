"""Ask NVIDIA's driver what GPUs there are, without needing any package."""

import ctypes
from dataclasses import dataclass
from functools import cache

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # in cuda.h's CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


@cache
def gpus() -> tuple[Gpu, ...]:
    """Those that this process may use, in CUDA's order; none if the driver fails."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    name = ctypes.create_string_buffer(256)
    found = []
    for ordinal in range(count.value):
        if (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        ):
            return ()
        found.append(Gpu(name.value.decode(errors="replace"), (major.value, minor.value)))
    return tuple(found)


def device_count() -> int:
    return len(gpus())
