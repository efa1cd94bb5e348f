"""Reads what an adapter does to the embedding and the output layer, besides plain LoRA.

It may hold either one whole, or new rows for some tokens. An embedding then has rows of its own.
The change to an output layer is written as one more LoRA term.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..models.decoder import Decoder
from ..weights.peft_files import EMBEDDING, HEAD
from .lora import TokenRows, Update
from .settings import Settings, UnusableAdapterError

Parts = Mapping[str, Tensor]  # one module's tensors, by the ending of their names
_ROWS = "trainable_tokens_delta"  # which replace the old rows, despite their name


def read_vocabulary(
    modules: Mapping[str, Parts], settings: Settings, model: Decoder
) -> tuple[TokenRows | None, Update | None]:
    """Returns the embedding's own rows, and the term that the output layer gains."""
    of_embedding, of_head = modules.get(EMBEDDING, {}), dict(modules.get(HEAD, {}))
    head_ids = settings.trained_tokens(HEAD)
    if model.embedding is model.head:  # PEFT unties only a module that it saves as its own
        head_ids = head_ids or settings.trained_tokens(EMBEDDING)
        shared = [_ROWS] if settings.saves(EMBEDDING) else [_ROWS, "weight"]
        if not settings.saves(HEAD):
            of_head = {key: of_embedding[key] for key in shared if key in of_embedding} | of_head

    dtype = model.precision.dtype
    embeddings = term = None
    if of_embedding:
        old, new = _tables(EMBEDDING, of_embedding, settings.trained_tokens(EMBEDDING), model)
        if "lora_embedding_A" in of_embedding:
            new = new + _low_rank_change(of_embedding, settings, new.shape)
        if len(ids := _changed_rows(EMBEDDING, old, new, dtype)):
            embeddings = TokenRows(ids, new[ids].to(dtype))
    if of_head:
        old, new = _tables(HEAD, of_head, head_ids, model)
        if len(ids := _changed_rows(HEAD, old, new, dtype)):
            term = _as_term(new - old, ids, dtype)
    return embeddings, term


def _tables(name: str, parts: Parts, token_ids: list[int], model: Decoder) -> tuple[Tensor, Tensor]:
    """Returns a table in float32 as the model has it, and as the adapter leaves it."""
    old = model.stored_vocabulary(f"model.{name}.weight" if name == EMBEDDING else f"{name}.weight")
    new = old
    if (saved := parts.get("weight")) is not None:
        if saved.shape != old.shape:
            raise UnusableAdapterError(
                f"has {name} of shape {list(saved.shape)}, and this model's is {list(old.shape)}: "
                "an adapter that adds tokens must be given as the model"
            )
        is_unchanged = (old.to(saved.dtype) == saved).all(1, keepdim=True)
        new = torch.where(is_unchanged, old, saved.float())
    if (rows := parts.get(_ROWS)) is not None:
        fits = all(0 <= token < len(old) for token in token_ids)
        if not fits or rows.shape != (len(token_ids), old.shape[1]):
            raise UnusableAdapterError(
                f"has rows of {name} that trainable_token_indices does not fit"
            )
        new = new.index_copy(0, torch.tensor(token_ids, device="cpu"), rows.float())
    return old, new


def _low_rank_change(parts: Parts, settings: Settings, shape: torch.Size) -> Tensor:
    module = f"model.{EMBEDDING}"
    rank = settings.rank(module)
    down, up = parts["lora_embedding_A"], parts.get("lora_embedding_B")
    if up is None or (down.shape, up.shape) != ((rank, shape[0]), (shape[1], rank)):
        raise UnusableAdapterError(f"has factors for {EMBEDDING} that do not fit this model")
    # Element by element, since a library's matmul would round otherwise on another machine.
    change = down.new_zeros(shape, dtype=torch.float32)
    for by_token, by_channel in zip(down.float(), up.float().T, strict=True):
        change += by_token[:, None] * by_channel
    return change * settings.scale(module)


def _changed_rows(name: str, old: Tensor, new: Tensor, dtype: torch.dtype) -> Tensor:
    if not new.to(dtype).isfinite().all():
        raise UnusableAdapterError(f"has values in {name} that are not finite in {dtype}")
    return (old != new).any(1).nonzero().flatten()


def _as_term(change: Tensor, token_ids: Tensor, dtype: torch.dtype) -> Update:
    """Its rank is the number of changed rows or the width, whichever is less."""
    vocab_size, width = change.shape
    if len(token_ids) >= width:
        return Update(torch.eye(width, dtype=dtype, device="cpu"), change.to(dtype), scale=1.0)
    up = change.new_zeros(vocab_size, len(token_ids), dtype=dtype)
    up[token_ids, range(len(token_ids))] = 1
    return Update(change[token_ids].to(dtype), up, scale=1.0)
