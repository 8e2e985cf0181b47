"""Write trained networks into a model bundle."""

import copy
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save
from torch import nn

from batchage.arrays import Array
from batchage.backends.bundle import FORMAT_VERSION, MANIFEST, NETWORKS, REFERENCE, file_hash
from batchage.backends.torch_engine import TorchEngine
from batchage.files import atomic_write

_READABLE_BY_ALL = 0o644


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, _READABLE_BY_ALL) as file:
        file.write(content)


def save_weights(network: nn.Module, path: Path) -> None:
    """Matrices go in half precision, which halves the bundle; statistics and biases stay exact."""
    state = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    write_file(path, save({name: t.half() if t.ndim > 1 else t for name, t in state.items()}))


def write_bundle(
    folder: Path,
    networks: dict[str, nn.Module],
    examples: dict[str, list[Array]],
    description: dict[str, Any],
) -> None:
    """`examples` become the reference inputs, so they must be averages and no one's film."""
    reference: dict[str, Array] = {}
    for name, trained in networks.items():
        network = copy.deepcopy(trained).cpu().eval()
        for matrix in (p for p in network.parameters() if p.ndim > 1):
            matrix.data = matrix.data.half().float()  # as stored, so that back ends start alike
        inputs = [array.astype(np.float16).astype(np.float32) for array in examples[name]]
        save_weights(network, folder / f"{name}.safetensors")
        write_file(folder / f"{name}.onnx", to_onnx(network, name, inputs).SerializeToString())
        arrays = [*inputs, *TorchEngine(network)(*inputs)]
        names = [*NETWORKS[name][0], *NETWORKS[name][1]]
        reference |= {key: a.astype(np.float16) for key, a in zip(names, arrays, strict=True)}
    packed = io.BytesIO()
    np.savez_compressed(packed, allow_pickle=False, **reference)
    write_file(folder / REFERENCE, packed.getvalue())
    files = [f"{name}.{kind}" for name in networks for kind in ("onnx", "safetensors")]
    hashes = {name: file_hash(folder / name) for name in [*files, REFERENCE]}
    manifest = {"format_version": FORMAT_VERSION, **description, "sha256": hashes}
    write_file(folder / MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")


def to_onnx(
    network: nn.Module, name: str, inputs: list[Array], *, half: bool = True
) -> onnx.ModelProto:
    """A graph with a dynamic batch, and none of the exporter's notes on local source paths."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, inputs)),
            input_names=list(NETWORKS[name][0]),
            output_names=list(NETWORKS[name][1]),
            dynamic_shapes=tuple({0: batch} for _ in inputs),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    if half:
        _to_half_precision(graph)
    onnx.checker.check_model(model, full_check=True)
    return model


def _to_half_precision(graph: onnx.GraphProto) -> None:
    """TensorRT takes precision from the graph's types. Inputs and outputs stay float32."""
    scales = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in scales:
            values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    inner = {value.name: f"{value.name}_half" for value in [*graph.input, *graph.output]}
    for node in graph.node:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for value in graph.input:
        cast = helper.make_node("Cast", [value.name], [inner[value.name]], to=TensorProto.FLOAT16)
        graph.node.insert(0, cast)
    for value in graph.output:
        cast = helper.make_node("Cast", [inner[value.name]], [value.name], to=TensorProto.FLOAT)
        graph.node.append(cast)
