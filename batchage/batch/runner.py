"""Choose where a run's workers live: in child processes, a private Ray or a cluster."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from batchage.backends import cuda
from batchage.backends.bundle import Bundle
from batchage.backends.select import Backend
from batchage.batch.messages import Pool, WorkerSettings
from batchage.batch.processes import ProcessPool
from batchage.batch.ray.session import can_be_private, joined_ray, private_ray
from batchage.batch.settings import Settings
from batchage.cores import usable_cpus
from batchage.errors import BatchageError

FILES_WORTH_RAY = 20_000  # below this, starting Ray would be much of the run
_FILES_WORTH_RAY_ON_A_GPU = 300  # without Ray, one process reads for the GPU
_FILES_WORTH_A_WORKER = 12
_LARGEST_CLUSTER = 100_000  # CPUs


def count_workers(files: float, cpus: int | None) -> int:
    """For this many films, on at most `cpus` cores; by default, on those of this machine."""
    return math.ceil(min(cpus or usable_cpus(), files / _FILES_WORTH_A_WORKER))


@dataclass(frozen=True)
class Runner:
    settings: Settings
    for_workers: WorkerSettings
    bundle: Bundle
    backend: Backend | None  # None where the nodes of a cluster choose their own
    say: Callable[[str], None]

    @contextmanager
    def started(
        self, listed: int, most: float, processes: ProcessPool
    ) -> Iterator[tuple[str, Pool]]:
        """Its name and its workers, for the files `listed` so far and at `most` so many in all."""
        settings, on_gpu = self.settings, bool(self.backend and self.backend.on_gpu)
        if settings.address:
            workers = count_workers(most, settings.workers or _LARGEST_CLUSTER)
            with self._under_ray(joined_ray(settings.address), workers) as cluster:
                yield "cluster", cluster
            return
        workers = count_workers(most, settings.workers)
        is_large = (
            most >= _FILES_WORTH_RAY_ON_A_GPU if on_gpu else min(most, listed) >= FILES_WORTH_RAY
        )
        with ExitStack() as stack:
            pool: Pool | None = None
            if settings.runner == "ray" or (
                settings.runner == "auto" and is_large and can_be_private()
            ):
                processes.close()
                session = private_ray(workers, cuda.device_count() if on_gpu else 0)
                try:
                    pool = stack.enter_context(self._under_ray(session, workers))
                except BatchageError as error:  # on a busy machine, Ray gives up after 30 s
                    if settings.runner == "ray":
                        raise
                    self.say(f"{str(error).rstrip('.')}. Going on with plain processes.")
            if pool is None:
                stack.enter_context(processes)
                processes.start(self.for_workers, workers, on_gpu=on_gpu)
            yield ("ray", pool) if pool else ("processes", processes)

    @contextmanager
    def _under_ray(self, session: AbstractContextManager[None], workers: int) -> Iterator[Pool]:
        with session:
            from ray.exceptions import RayError

            from batchage.batch.ray.pool import RayPool

            scorers, private = self.settings.scorers_per_gpu, not self.settings.address
            try:
                yield RayPool(
                    self.for_workers, self.bundle, workers, scorers, self.say, private=private
                )
            except RayError as error:
                raise BatchageError(
                    f"Ray failed ({type(error).__name__}: {error!s:.300})."
                ) from None
