"""Shows how many of a call's replies have ended, and their speed."""

import time

from tqdm import tqdm

from ..core.request import Request

_REDRAW_SECONDS = 0.1


class ProgressBar:
    def __init__(self, requests: list[Request]) -> None:
        self._requests = requests
        self._started = self._drawn_at = time.perf_counter()
        self._bar = tqdm(total=len(requests), unit="reply", miniters=0)

    def catch_up(self) -> None:
        if time.perf_counter() - self._drawn_at > _REDRAW_SECONDS:
            self._draw()

    def close(self) -> None:
        self._draw()
        self._bar.close()

    def _draw(self) -> None:
        self._drawn_at = time.perf_counter()
        tokens = sum(len(request.sampling.output) for request in self._requests)
        speed = tokens / (self._drawn_at - self._started)
        self._bar.set_postfix_str(f"{speed:.0f} tokens/s", refresh=False)
        self._bar.update(sum(request.finished for request in self._requests) - self._bar.n)
