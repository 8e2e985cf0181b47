"""The CPU back end: OpenVINO, on one thread for each worker."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from batchage.arrays import Array
from batchage.backends import plan_cache
from batchage.backends.bundle import Bundle
from batchage.errors import BatchageError

# OpenVINO reports each import to its maker unless this package is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import opset13  # noqa: E402

# Never freed: its CPU plugin owns the stack that signals run on, and without it they would crash.
_CORE = openvino.Core()
_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",  # the default varies with the processor, and so would ages
    "INFERENCE_NUM_THREADS": 1,
    "NUM_STREAMS": 1,
    "ENABLE_CPU_PINNING": False,  # or every worker would pin itself to the first core
}
_PROCESSOR = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
_GROUP = 4
_LARGEST_GROUPED_SAMPLE = 256**2  # pixels; a larger one keeps the weights busy by itself
_SAMPLES_BEFORE_GROUPING = 100  # about as many as repay a second compilation


class CpuEngine:
    """One network, compiled for this processor. It takes and returns batches of float32 arrays.

    Fixed shapes compile best, and few samples at a time keep the activations in cache.
    Small samples go in groups, which fetch each weight once for all.
    """

    def __init__(self, bundle: Bundle, network: str) -> None:
        self._bundle, self._network = bundle, network
        self._inputs, self._outputs = bundle.ports(network)
        self._examples = bundle.reference(network)[0]
        self._requests = {1: self._load(1)}
        small = sum(example[0].size for example in self._examples) <= _LARGEST_GROUPED_SAMPLE
        self._until_grouping = _SAMPLES_BEFORE_GROUPING if small else np.inf

    def __call__(self, *inputs: Array) -> list[Array]:
        total, start, results = len(inputs[0]), 0, []
        self._until_grouping -= total if total >= _GROUP else 0
        if self._until_grouping < 0:
            self._start_grouping()
        while start < total:
            count = max(size for size in self._requests if size <= total - start)
            results.append(self._infer(self._requests[count], inputs, slice(start, start + count)))
            start += count
        return [np.concatenate(column) for column in zip(*results, strict=True)]

    def _start_grouping(self) -> None:
        """Only if a sample gets the same bits as alone, or results would depend on its company."""
        self._until_grouping = np.inf
        try:
            request = self._load(_GROUP)
        except (OSError, BatchageError):  # the model's folder has gone or changed
            return
        group = [np.resize(array, (_GROUP, *array.shape[1:])) for array in self._examples]
        if all(map(np.array_equal, self._infer(request, group, slice(None)), self(*group))):
            self._requests[_GROUP] = request

    def _load(self, count: int) -> "_Request":
        """Compiling takes five times as long as loading what an earlier run has compiled."""
        key = self._plan_key(count)
        if plan := plan_cache.read_plan(key):
            with suppress(RuntimeError):
                return _Request(_CORE.import_model(plan, "CPU", _SETTINGS))
        model = _CORE.read_model(self._bundle.read_graph(self._network))
        examples = dict(zip(self._inputs, self._examples, strict=True))
        model.reshape({p.any_name: [count, *examples[p.any_name].shape[1:]] for p in model.inputs})
        _multiply_as_groups_do(model)
        compiled = _CORE.compile_model(model, "CPU", _SETTINGS)
        plan_cache.keep_recent(key, compiled.export_model().getvalue(), family="cpu_")
        return _Request(compiled)

    def _plan_key(self, count: int) -> str:
        """Covers all that a plan depends on. Machines of several kinds may share a home folder."""
        facts: list[object] = [
            self._bundle.graph_hash(self._network),
            openvino.__version__,
            _SETTINGS,
            _GROUP,  # as often as `_multiply_as_groups_do` repeats a row
        ]
        facts += [example.shape[1:] for example in self._examples]
        facts += [_CORE.get_property("CPU", name) for name in _PROCESSOR]
        return f"cpu_{self._network}_{hashlib.sha256(str(facts).encode()).hexdigest()[:16]}_{count}"

    def _infer(self, request: "_Request", inputs: Sequence[Array], rows: slice) -> list[Array]:
        for name, array in zip(self._inputs, inputs, strict=True):
            if name in request.arrays:  # the sex may not matter
                request.arrays[name][:] = array[rows]
        request.run()
        return [request.arrays[name].copy() for name in self._outputs]


def _multiply_as_groups_do(model: openvino.Model) -> None:
    """Stacks of single rows have a kernel of their own, which rounds otherwise. Repeat the rows."""
    for product in (op for op in model.get_ops() if op.get_type_name() == "MatMul"):
        if list(product.input(0).get_shape())[1:-1] == [1]:
            users = product.output(0).get_target_inputs()
            repeated = opset13.concat([product.input_value(0)] * _GROUP, axis=1)
            product.input(0).replace_source_output(repeated.output(0))
            product.validate_and_infer_types()
            first = opset13.slice(product, [0], [1], [1], axes=[1])
            for user in users:
                user.replace_source_output(first.output(0))


class _Request:
    """Its inputs and outputs are arrays that stay in place, which spares OpenVINO's conversions."""

    def __init__(self, model: openvino.CompiledModel) -> None:
        self._request = model.create_infer_request()
        ports = [*model.inputs, *model.outputs]
        self.arrays = {name: self._request.get_tensor(p).data for p in ports for name in p.names}

    def run(self) -> None:
        self._request.infer(share_outputs=True)


def load(bundle: Bundle, network: str, on_gpu: bool) -> CpuEngine:
    """Return the engine of one of a bundle's networks."""
    return CpuEngine(bundle, network)
