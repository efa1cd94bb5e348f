"""The sources of drafts, by the value of the option `speculation`."""

from collections.abc import Callable

from .draft_model import DraftModel
from .drafter import Drafter, DrafterInputs
from .ngram import NgramDrafter

DRAFTERS: dict[str, Callable[[DrafterInputs], Drafter]] = {
    "ngram": NgramDrafter,
    "draft": DraftModel,
    "mtp": DraftModel,
}
