"""Works out the cores and GPUs that one engine asks of Ray."""

from typing import NamedTuple

from ..config import EngineConfig
from ..errors import InvalidInputError
from ..startup.host import usable_cores


class Reservation(NamedTuple):
    """What one replica needs, and a config that keeps its engine within that."""

    config: EngineConfig
    num_cpus: int
    num_gpus: int


def reserve(config: EngineConfig, num_replicas: int) -> Reservation:
    """Settles the device and the thread count, judging by the machine that this runs on.

    Left to itself, an engine would take the whole of the machine that Ray puts it on.
    """
    if config.device not in ("auto", "cpu", "cuda"):
        raise InvalidInputError(
            f"device={config.device!r} cannot be used: Ray hands out the cards, so say cpu or cuda",
            "device",
        )
    if config.trace and num_replicas > 1:
        message = "trace cannot be used with several replicas, which would all write one file"
        raise InvalidInputError(message, "trace")

    ranks = config.tensor_parallel_size
    if _uses_cuda(config.device):
        device = "cuda"
        num_gpus = ranks
        default_threads = 1
    else:
        device = "cpu"
        num_gpus = 0
        default_threads = max(1, usable_cores() // (num_replicas * ranks))

    threads = config.num_threads or default_threads
    return Reservation(
        config=config.replace(device=device, num_threads=threads),
        num_cpus=threads * ranks,
        num_gpus=num_gpus,
    )


def _uses_cuda(device: str) -> bool:
    if device != "auto":
        return device == "cuda"

    from microengine_kernels.cuda import has_cuda  # imports torch

    return has_cuda()
