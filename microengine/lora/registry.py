"""Knows an engine's LoRA adapters by name, and keeps each loaded for as long as it is used."""

import dataclasses
import itertools
import os
import reprlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence

from ..control.control import Control
from ..core.request import Request
from ..errors import InvalidInputError
from ..text.tokenizer import Tokenizer
from ..weights.peft_files import find_adapter
from .chat_files import AdapterChat, read_adapter_chat
from .forward import AddLora, RemoveLora
from .peft import read_lora

_MOST_UNNAMED = 32  # adapters that stay loaded because a `LoRARequest` once asked for them


@dataclasses.dataclass(frozen=True)
class LoRARequest:
    """An adapter that is loaded when a request first asks for it. The fields are vLLM's."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = dataclasses.field(default=False, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        _check_name(self.lora_name)
        _check_path(self.lora_path)
        if not isinstance(self.lora_int_id, int) or self.lora_int_id < 1:
            message = f"lora_int_id must be above 0, got {reprlib.repr(self.lora_int_id)}"
            raise InvalidInputError(message, "lora_int_id")


LoraChoice = str | LoRARequest | None
LoraChoices = LoraChoice | Sequence[LoraChoice]


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded adapter. Its slot is freed once no name and no request refers to it."""

    slot: int
    digest: bytes
    chat: AdapterChat

    def apply_to(self, request: Request) -> None:
        request.adapter = self
        request.lora_slot = self.slot
        request.lora_digest = self.digest


class LoraRegistry:
    """Holds the loaded LoRA adapters by name. Thread-safe; do not call it from the step loop."""

    def __init__(self, control: Control, tokenizer: Tokenizer, takes_templates: bool) -> None:
        """With `takes_templates`, an adapter's own chat template serves its chats."""
        self._control = control
        self._tokenizer = tokenizer
        self._takes_templates = takes_templates
        self.default: Adapter | None = None  # of a PEFT folder that was given as the model
        self._named: dict[str, Adapter] = {}
        self._unnamed: OrderedDict[LoRARequest, Adapter] = OrderedDict()  # the latest comes last
        self._unnamed_lock = threading.Lock()
        self._used_slots: set[int] = set()  # touched only between steps

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def load_default(self, path: str | os.PathLike[str]) -> None:
        self.default = self._load(path, is_the_model=True)

    def load(self, name: str, path: str | os.PathLike[str]) -> None:
        """Requests that began with an earlier adapter of this name end with it."""
        _check_name(name)
        _check_path(path)
        self._named[name] = self._load(path)

    def unload(self, name: str) -> None:
        if self._named.pop(name, None) is None:
            raise self._unknown(name)

    def find(self, choice: LoraChoice) -> Adapter | None:
        """Returns the adapter to run with, or None for the plain model."""
        if choice is None:
            return self.default
        if isinstance(choice, LoRARequest):
            return self._for_request(choice)
        if not isinstance(choice, str):
            message = f"lora_request must be a name or a LoRARequest, got {reprlib.repr(choice)}"
            raise InvalidInputError(message, "lora_request")
        if adapter := self._named.get(choice):
            return adapter
        raise self._unknown(choice)

    def find_each(self, choices: list[LoraChoice]) -> list[Adapter | None]:
        """A choice that is repeated is loaded once, even with `load_inplace`."""
        distinct = {id(choice): choice for choice in choices}
        found = {key: self.find(choice) for key, choice in distinct.items()}
        return [found[id(choice)] for choice in choices]

    def _for_request(self, request: LoRARequest) -> Adapter:
        with self._unnamed_lock:
            if request.load_inplace or request not in self._unnamed:
                self._unnamed[request] = self._load(request.lora_path)
            self._unnamed.move_to_end(request)
            if len(self._unnamed) > _MOST_UNNAMED:
                self._unnamed.popitem(last=False)
            return self._unnamed[request]

    def _load(self, path: str | os.PathLike[str], *, is_the_model: bool = False) -> Adapter:
        lora = read_lora(os.fspath(path), self._control.worker.runner.model)
        content = lora.to_bytes()
        chat = AdapterChat()
        if not is_the_model:  # whose files the engine has read already
            folder = find_adapter(os.fspath(path))
            chat = read_adapter_chat(folder, self._tokenizer, with_template=self._takes_templates)

        def add() -> Adapter:
            self._control.require_awake()
            slot = next(slot for slot in itertools.count(1) if slot not in self._used_slots)
            self._control.apply(AddLora(slot, content))
            self._used_slots.add(slot)
            adapter = Adapter(slot, lora.digest, chat)
            weakref.finalize(adapter, _free, weakref.ref(self), slot).atexit = False
            return adapter

        return self._control.wait(self._control.core.call(add))

    def free(self, slot: int) -> None:
        """It never blocks, since the garbage collector may call it in the middle of a step."""

        def remove() -> None:
            self._control.apply(RemoveLora(slot))
            self._used_slots.remove(slot)

        self._control.when_awake(remove)

    def _unknown(self, name: str) -> InvalidInputError:
        loaded = ", ".join(map(repr, self.names)) or "none"
        message = f"there is no adapter {reprlib.repr(name)}; those loaded are: {loaded}"
        return InvalidInputError(message, "lora_request")


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and name):
        message = f"an adapter's name must be text, got {reprlib.repr(name)}"
        raise InvalidInputError(message, "lora_name")


def _check_path(path: object) -> None:
    if not (isinstance(path, str | os.PathLike) and os.fspath(path)):
        message = f"an adapter's path must be a folder or a hub name, got {reprlib.repr(path)}"
        raise InvalidInputError(message, "lora_path")


def _free(owner: weakref.ref[LoraRegistry], slot: int) -> None:
    if adapters := owner():
        adapters.free(slot)
