"""Loads a model, and puts together the parts behind an engine."""

from ..config import EngineConfig
from ..control.control import Control
from ..control.worker import Worker
from ..core.worker.ranks import Ranks
from ..disk_cache.connector import DiskConnector
from ..distributed.launch import start_ranks
from ..lora.registry import LoraRegistry
from ..outputs import EngineStats
from ..startup.assemble import make_core
from ..startup.host import usable_cores
from ..startup.load import start
from ..startup.memory import release_unused_memory
from ..threads.pools import ThreadPools
from .chat_inputs import ChatProcessor
from .inputs import InputProcessor


class Internals:
    """The server, the tests and the benchmarks use these. They are no part of the public API."""

    def __init__(self, config: EngineConfig) -> None:
        loaded = start(config, Ranks()) if config.tensor_parallel_size == 1 else start_ranks(config)
        self.checkpoint = loaded.checkpoint
        self.threads = ThreadPools(usable_cores())
        self.core = make_core(config, loaded)
        self.inputs = InputProcessor(loaded, config.block_size, self.threads)
        self.chats = ChatProcessor(loaded, self.inputs, config.default_chat_template_kwargs)
        self.control = Control(self.core, Worker(loaded))
        self.adapters = LoraRegistry(self.control, loaded.tokenizer, not config.chat_template)
        self._device = loaded.runner.placement.device
        self._disk: DiskConnector | None = None
        try:
            if config.prefix_cache_dir:
                self._disk = DiskConnector(config, self.control, self.threads)
                self.core.connect(self._disk)
                self.control.on_reset = self._disk.store.clear
            if folder := self.checkpoint.lora_folder:
                self.adapters.load_default(folder)
            for name, path in (config.lora_modules or {}).items():
                self.adapters.load(name, path)
        except BaseException:
            self.close()
            raise

    def stats(self) -> EngineStats:
        stats = self.core.stats()
        if self._disk:
            stats["disk_cache"] = self._disk.store.stats.copy()
        return stats

    def close(self, error: Exception | None = None) -> None:
        """Fails the requests that are left, and frees the weights, the cache and the threads."""
        self.core.close(error)
        self.control.close()
        if self._disk:
            self._disk.store.flush()
        self.chats.media = None
        self.threads.close()
        release_unused_memory(self._device)
