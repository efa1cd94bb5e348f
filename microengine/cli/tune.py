"""`microengine tune`: finds the matmul's fastest tiles for one model on this GPU."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from ..config import EngineConfig
from ..errors import InvalidInputError, one_line
from ..options import Options, pick

if TYPE_CHECKING:
    from microengine_kernels import Backend
    from microengine_kernels.cuda.tuner import Tuning

    from ..startup.load import LoadedModel

_MICROSECONDS = 1e6  # in a second


class TuneOptions(Options, frozen=True, kw_only=True):
    """The options of `tune`, beside the engine's."""

    seconds: Annotated[
        float, Meta(gt=0, description="how long to try tiles, once the model has loaded")
    ] = 300.0


def tune(values: dict[str, Any]) -> int:
    """Time the matmul's tiles on this GPU, and keep the fastest that give the same bits."""
    options = TuneOptions(**pick(values, TuneOptions))
    config = EngineConfig(**pick(values, EngineConfig))
    _require_card(config)

    started = _start(config)
    with contextlib.closing(started.ranks):
        backends = _tunable_backends(started)
        _tune_all(backends, options.seconds / len(backends))
    return 0


def _require_card(config: EngineConfig) -> None:
    from microengine_kernels import cuda

    from ..startup.devices import resolve_device

    device = resolve_device(config.device)
    if not cuda.runs_triton(device):
        message = f"tune needs a CUDA card and Triton, and this model would run on {device}"
        if device.type == "cuda":
            message += " without Triton"
        raise InvalidInputError(message, "device")


def _start(config: EngineConfig) -> "LoadedModel":
    """Starts the model as an engine would, so that its matrices have the same shapes."""
    from ..core.worker.ranks import Ranks
    from ..distributed.launch import start_ranks
    from ..startup.load import start

    if config.tensor_parallel_size == 1:
        return start(config, Ranks())
    return start_ranks(config)


def _tunable_backends(started: "LoadedModel") -> list["Backend"]:
    """Returns the backends of the model and of any draft model, where they use our matmul."""
    from microengine_kernels.cuda.tuner import tunable_shapes

    workers = filter(None, [started.runner, started.draft_runner])
    backends = dict.fromkeys(worker.model.backend for worker in workers)
    tunable = list(filter(tunable_shapes, backends))
    if not tunable:
        raise InvalidInputError(
            "there is nothing to tune: this model uses the vendor's matmul, "
            "because it runs on the adapter or is not exact"
        )
    return tunable


def _tune_all(backends: list["Backend"], seconds_each: float) -> None:
    import torch

    from microengine_kernels.cuda import tile_store, tiles, tuner

    num_left = 0
    for backend in backends:
        try:
            tunings = tuner.tune(backend, seconds_each)
        except OSError as error:
            raise InvalidInputError(f"cannot keep the tiles: {one_line(error)}") from error
        except torch.OutOfMemoryError as error:
            message = f"{backend.device} ran out of memory: lower gpu_memory_utilization"
            raise InvalidInputError(message) from error

        for tuning in tunings:
            print(_describe(tuning))
        for shape in tuner.tunable_shapes(backend):
            num_left += len(tiles.BUCKETS) - len(tile_store.load(backend.device, shape))

    print(f"The tiles are kept in {tile_store.folder()}.")
    if num_left:
        print(f"Time ran out with {num_left} still to choose. Run the command again to go on.")


def _describe(tuning: "Tuning") -> str:
    before = tuning.seconds_before * _MICROSECONDS
    after = tuning.seconds * _MICROSECONDS
    return (
        f"{tuning.shape!s:36}{tuning.tokens:5} tokens{before:10.1f} ->{after:8.1f} us"
        f"  {tuning.tile}"
    )
