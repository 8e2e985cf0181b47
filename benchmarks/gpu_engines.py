"""Check TensorRT against torch, then time both: python -m benchmarks.gpu_engines

Times are wall-clock medians from NumPy arrays in to NumPy arrays out, so they include the copies
to and from the GPU. Needs the `gpu` and `train` extras, and imports neither Ray nor polars.
"""

import statistics
import timeit
from pathlib import Path

import click
import numpy as np

from batchage.arrays import Array
from batchage.backends import cuda
from batchage.backends.bundle import NETWORKS, Bundle, load_bundle
from batchage.backends.reference import TOLERANCES
from batchage.backends.select import Backend, choose_backend, load_engines
from batchage.cli.options import model_option
from batchage.errors import BatchageError
from batchage.hand.scorer import Engine

_WARM_UP_CALLS = 5
_LARGEST_SHIFT = 6  # pixels


def varied_inputs(bundle: Bundle, network: str, count: int) -> list[Array]:
    """The reference inputs, picked and shifted at random, so that misplaced rows show."""
    chance = np.random.default_rng(count)
    examples = bundle.reference(network)[0]
    picks = chance.integers(len(examples[0]), size=count)
    inputs = [array[picks] for array in examples]
    for images in (array for array in inputs if array.ndim == 4):
        for image in images:
            shift = chance.integers(-_LARGEST_SHIFT, _LARGEST_SHIFT + 1, 2)
            image[:] = np.roll(image, shift, axis=(1, 2))
    return inputs


def require_parity(bundle: Bundle, engines: dict[str, Engine], sizes: tuple[int, ...]) -> None:
    """Against torch on the CPU, whose arithmetic is plain float32."""
    for network, exact in load_engines(bundle, Backend("torch", False, "reference")).items():
        inputs = varied_inputs(bundle, network, max(sizes))
        expected = exact(*inputs)
        for size in sizes:
            found = engines[network](*(array[:size] for array in inputs))
            for name, ours, theirs in zip(NETWORKS[network][1], found, expected, strict=True):
                gap = np.abs(ours - theirs[:size]).max()
                click.echo(f"{name:9} batch {size:3}: within {gap:.4f} of torch")
                if not gap <= TOLERANCES[name]:
                    raise BatchageError(f"{TOLERANCES[name]} is allowed, so nothing was timed.")


def milliseconds(engine: Engine, inputs: list[Array], repeats: int) -> float:
    seconds = timeit.repeat(lambda: engine(*inputs), repeat=_WARM_UP_CALLS + repeats, number=1)
    return 1000 * statistics.median(seconds[_WARM_UP_CALLS:])


def compare(bundle: Bundle, backend: str, sizes: tuple[int, ...], repeats: int) -> None:
    candidate, baseline = choose_backend(backend), choose_backend("torch")
    if candidate.on_gpu and not baseline.on_gpu:
        raise BatchageError("This torch cannot use the GPU. Install a CUDA build of it.")
    click.echo(f"Model {bundle.id}, {next(iter(cuda.gpus()), 'no GPU')}")
    engines = load_engines(bundle, candidate)
    require_parity(bundle, engines, sizes)
    click.echo(f"\n| Network | Batch | {baseline.label} ms | {candidate.label} ms | Ratio |")
    click.echo("|---|---|---|---|---|")
    for network, eager in load_engines(bundle, baseline).items():
        for size in sizes:
            inputs = varied_inputs(bundle, network, size)
            theirs, ours = (milliseconds(e, inputs, repeats) for e in (eager, engines[network]))
            click.echo(f"| {network} | {size} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.1f} |")


@click.command(help=__doc__)
@model_option
@click.option("--backend", type=click.Choice(["tensorrt", "cpu"]), default="tensorrt")
@click.option("--batch", type=click.IntRange(1), multiple=True, default=(1, 16, 64, 200))
@click.option("--repeats", type=click.IntRange(1), default=50)
def main(model: Path | None, backend: str, batch: tuple[int, ...], repeats: int) -> None:
    try:
        compare(load_bundle(model), backend, batch, repeats)
    except BatchageError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
