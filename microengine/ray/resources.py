"""What one engine asks of Ray."""

from ..config import EngineConfig
from ..errors import InvalidInputError
from ..worker.host import usable_cores


def reserve(config: EngineConfig, num_replicas: int) -> tuple[EngineConfig, dict[str, float]]:
    """Settles `auto` and the thread count by this machine, since an engine would otherwise take all of its own."""
    ranks, device = config.tensor_parallel_size, config.device
    if device not in ("auto", "cpu", "cuda"):
        raise InvalidInputError(
            f"device={device!r} cannot be used: Ray hands out the cards, so say cpu or cuda",
            "device",
        )
    if config.trace and num_replicas > 1:
        raise InvalidInputError(
            "trace cannot be used with several replicas, which would all write one file", "trace"
        )
    on_cards = device == "cuda"
    if device == "auto":
        from microengine_kernels.cuda import has_cuda

        on_cards = has_cuda()
    threads = config.num_threads or (
        1 if on_cards else max(1, usable_cores() // (num_replicas * ranks))
    )
    config = config.replace(device="cuda" if on_cards else "cpu", num_threads=threads)
    return config, {"num_cpus": threads * ranks, "num_gpus": ranks * on_cards}
