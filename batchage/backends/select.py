"""Which back end to use, and loading it."""

import importlib
import importlib.util
from dataclasses import dataclass

from batchage.backends import cuda
from batchage.backends.bundle import NETWORKS, Bundle
from batchage.backends.reference import require_reference_outputs
from batchage.errors import BatchageError
from batchage.hand.scorer import Engine, Scorer

_INSTALL = 'In a checkout of batchage, run: pip install ".[{extra}]"'
_MODULES = {"tensorrt": "tensorrt_engine", "torch": "torch_engine", "cpu": "cpu_engine"}
TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")


@dataclass(frozen=True)
class Backend:
    name: str  # tensorrt, torch or cpu
    on_gpu: bool
    why: str

    @property
    def label(self) -> str:
        return f"torch-{'cuda' if self.on_gpu else 'cpu'}" if self.name == "torch" else self.name


def choose_backend(requested: str) -> Backend:
    if requested == "cpu":
        return Backend("cpu", False, "as asked")
    gpu = cuda.device_count() > 0
    if requested == "torch":
        if not _installed("torch", "timm", "safetensors"):
            raise BatchageError(f"The torch back end is missing. {_INSTALL.format(extra='train')}")
        return Backend("torch", gpu and _torch_sees_cuda(), "as asked")
    if requested == "tensorrt":
        tensorrt_module_name()
        if not gpu:
            raise BatchageError(
                "TensorRT needs an NVIDIA GPU, and none is visible. Use --backend cpu."
            )
        return Backend("tensorrt", True, "as asked")
    if not gpu:
        return Backend("cpu", False, "no NVIDIA GPU is visible")
    if any(map(_installed, TENSORRT_MODULES)):
        return Backend("tensorrt", True, "an NVIDIA GPU and TensorRT are present")
    advice = _INSTALL.format(extra="gpu")
    if _installed("torch", "timm", "safetensors") and _torch_sees_cuda():
        return Backend("torch", True, f"there is a GPU but no TensorRT. {advice}")
    return Backend("cpu", False, f"there is a GPU, but nothing installed can use it. {advice}")


def tensorrt_module_name() -> str:
    for name in TENSORRT_MODULES:
        if _installed(name):
            return name
    raise BatchageError(f"TensorRT is not installed. {_INSTALL.format(extra='gpu')}")


def load_engines(bundle: Bundle, backend: Backend) -> dict[str, Engine]:
    module = importlib.import_module(f"batchage.backends.{_MODULES[backend.name]}")
    return {network: module.load(bundle, network, backend.on_gpu) for network in NETWORKS}


def load_scorer(bundle: Bundle, backend: Backend) -> Scorer:
    """A scorer whose engines have just reproduced the bundle's reference outputs."""
    engines = load_engines(bundle, backend)
    for network, engine in engines.items():
        require_reference_outputs(bundle, network, engine)
    return Scorer(bundle.method, engines["keypoints"], engines["stages"])


def _installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def _torch_sees_cuda() -> bool:
    import torch

    return torch.cuda.is_available()
