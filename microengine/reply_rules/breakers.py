"""Finds DRY's sequence breakers. A breaker is text, which a token may hold or begin."""

from collections.abc import Sequence

import numpy

from ..text.tokenizer import Tokenizer, require_unicode
from ..threads.cancellation import raise_if_cancelled

_LONGEST_TAIL = 20  # tokens, as in llama.cpp

_Tokens = Sequence[int] | numpy.ndarray


class Breakers:
    """Each is a head, which is one token, and a tail, which is empty if the head holds it all."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer | None, size: int) -> None:
        """`size` is that of the model's vocabulary. Without texts, no tokenizer is needed."""
        self.is_whole = numpy.zeros(size, bool)
        # By a tail's last token: each such tail, with its heads.
        self._tails: dict[int, dict[tuple[int, ...], set[int]]] = {}
        if not (tokenizer and texts):
            return
        words = [tokenizer.token_bytes(token) for token in range(size)]
        for text in set(texts):
            raise_if_cancelled()
            require_unicode(text, "dry_sequence_breakers")
            whole = text.encode()
            self.is_whole |= [whole in word for word in words]
            starts = {text[:cut].encode(): text[cut:] for cut in range(1, len(text))}
            endings = tuple(starts)
            heads = [token for token, word in enumerate(words) if word.endswith(endings)]
            for start, rest in starts.items():
                tail = tuple(tokenizer.encode(rest, add_special_tokens=False)[:_LONGEST_TAIL])
                own = {each for each in heads if words[each].endswith(start)}
                own -= {each for each in own if whole in words[each]}
                if own and tail:
                    self._tails.setdefault(tail[-1], {}).setdefault(tail, set()).update(own)

    def ending_at(self, tokens: _Tokens, end: int) -> range:
        """Returns the positions of the shortest breaker that ends here, or an empty range."""
        last = int(tokens[end - 1])
        starts = [end - 1] if self.is_whole[last] else []
        for tail, heads in self._tails.get(last, {}).items():
            start = end - 1 - len(tail)
            if start >= 0 and tokens[start] in heads and tuple(tokens[start + 1 : end]) == tail:
                starts.append(start)
        return range(max(starts), end) if starts else range(0)

    def latest(self, tokens: _Tokens) -> range:
        """Returns the breaker that starts last. Of those with one head, the longest counts."""
        latest = range(0)
        for end in range(len(tokens), 0, -1):
            if latest and end <= latest.start:
                break
            found = self.ending_at(tokens, end)
            if found and (not latest or found.start > latest.start):
                latest = found
        return latest
