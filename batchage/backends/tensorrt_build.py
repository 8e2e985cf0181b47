"""Turn a bundle's ONNX graphs into plans, with TensorRT 10, 11 or RTX."""

import importlib
import re
from functools import cache
from typing import Any

from batchage.backends.bundle import Bundle
from batchage.backends.cuda import Gpu
from batchage.backends.select import RTX_CAPABILITIES, is_rtx, tensorrt_module_name
from batchage.errors import BatchageError

LARGEST_BATCH = 64
# TensorRT does work on the host at each change of shape, so a batch is padded to one of these.
_BATCH_SIZES = (4, 16, 32, LARGEST_BATCH)
_TURING = (7, 5)

ADVICE = (
    "`batchage engines check --backend tensorrt` prints TensorRT's own messages. Common causes "
    "are a driver older than TensorRT's CUDA version, an unsupported GPU and full GPU memory. "
    "--backend cpu needs none of these."
)


class TensorRt:
    """The installed library, and the one logger that must outlive all that it makes."""

    def __init__(self, module: str) -> None:
        try:
            self.api: Any = importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise BatchageError(
                f"TensorRT is installed but does not load: {error}. "
                "Reinstall it with its libraries, or use --backend cpu."
            ) from None
        self.rtx = is_rtx(module)
        self.label = f"{'tensorrt-rtx' if self.rtx else 'tensorrt'}-{self.api.__version__}"
        if not self.rtx and int(self.api.__version__.split(".")[0]) < 10:
            raise BatchageError(f"{self.label} is too old. Install TensorRT 10 or later.")
        self.logger = self.api.Logger(self.api.Logger.ERROR)

    def start(self, part: str) -> Any:
        """A Builder or a Runtime."""
        try:
            return getattr(self.api, part)(self.logger)
        except (TypeError, RuntimeError):  # TypeError is how the bindings report a null pointer
            raise BatchageError(f"{self.label} could not start. {ADVICE}") from None

    def plan_key(self, bundle: Bundle, network: str, gpu: Gpu | None) -> str:
        """Names all that a plan depends on."""
        own = self._specific_to(gpu)
        target = f"{own.name}-sm{own.capability[0]}{own.capability[1]}" if own else "portable"
        parts = [network, bundle.graph_hash(network)[:16], self.label, target, LARGEST_BATCH]
        return "_".join(re.sub(r"[^a-z0-9.]+", "-", str(part).lower()) for part in parts)

    def build(self, bundle: Bundle, network: str, gpu: Gpu | None) -> bytes:
        own = self._specific_to(gpu)
        graph = bundle.read_graph(network)
        builder = self.start("Builder")
        # Precision comes from the graph's types. TensorRT 10 needs this flag for that.
        flags = 1 << int(self.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        definition = builder.create_network(flags)
        parser = self.api.OnnxParser(definition, self.logger)  # owns the weights until the end
        if not parser.parse(graph):
            faults = "; ".join(str(parser.get_error(n)) for n in range(parser.num_errors))
            raise BatchageError(
                f"{self.label} cannot read {bundle.graph(network)}: {faults}. Use --backend cpu."
            )
        config = builder.create_builder_config()
        config.add_optimization_profile(_batch_profile(builder, definition))
        if self.rtx and own:
            known = self.api.ComputeCapability
            target = getattr(known, f"SM{own.capability[0]}{own.capability[1]}", known.CURRENT)
            config.num_compute_capabilities = 1
            if not config.set_compute_capability(target, 0):
                raise BatchageError(f"{self.label} cannot build for {own}. {ADVICE}")
        plan = builder.build_serialized_network(definition, config)
        if plan is None:
            raise BatchageError(f"{self.label} could not build the {network} engine. {ADVICE}")
        return bytes(plan)

    def _specific_to(self, gpu: Gpu | None) -> Gpu | None:
        """None where RTX's default plan serves, which suits every GPU it lists but Turing."""
        if self.rtx and (gpu is None or gpu.capability in RTX_CAPABILITIES - {_TURING}):
            return None
        if gpu is None:
            raise BatchageError(
                f"{self.label} builds on the GPU that will run the engines, and none is visible. "
                "Only TensorRT-RTX builds without one."
            )
        return gpu


@cache
def installed_tensorrt() -> TensorRt:
    return TensorRt(tensorrt_module_name())


def padded_size(count: int) -> int:
    """The size at which a batch of `count` samples runs."""
    return next(size for size in _BATCH_SIZES if size >= count)


def _batch_profile(builder: Any, definition: Any) -> Any:
    """Tuned for full batches, which is what a busy worker sends."""
    profile = builder.create_optimization_profile()
    for tensor in map(definition.get_input, range(definition.num_inputs)):
        sample = tuple(tensor.shape)[1:]
        shapes = [(count, *sample) for count in (1, LARGEST_BATCH, LARGEST_BATCH)]
        profile.set_shape(tensor.name, *shapes)
    return profile
