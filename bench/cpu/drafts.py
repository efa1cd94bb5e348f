"""Times the drafts that need no model against `speculation="off"`, on what users ask of a model."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from bench.support.prose import PROSE
from bench.support.records import PERSON, extraction_messages
from microengine import Engine, SamplingParams, StructuredOutputsParams

GREEDY = SamplingParams(temperature=0, max_tokens=128)
CITIES = ["Lima", "Oslo", "Accra", "Hanoi", "Quito", "Perth", "Turin", "Osaka"]
TOPICS = ["tides", "bread", "chess", "volcanoes", "jazz", "bees", "glass", "maps", "sleep", "tea"]
FORECAST = {
    "type": "object",
    "properties": {
        "city_name": {"type": "string"},
        "temperature_unit": {"enum": ["celsius", "fahrenheit"]},
        "number_of_days": {"type": "integer"},
    },
    "required": ["city_name", "temperature_unit", "number_of_days"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather_forecast", "parameters": FORECAST, "strict": True}
WRONG_SHARE = 0.1  # of a prediction's words, in runs of `WRONG_RUN`
WRONG_RUN = 3


class Call(NamedTuple):
    conversations: list[Any]
    params: SamplingParams
    tools: list[Any] | None = None

    def run(self, engine: Engine) -> tuple[float, list[str]]:
        started = time.perf_counter()
        results = engine.chat(self.conversations, self.params, tools=self.tools, progress=False)
        return time.perf_counter() - started, [repr(each.outputs) for each in results]


def asking(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def extraction(_: Engine, index: int) -> Call:
    params = GREEDY.replace(structured_outputs=StructuredOutputsParams(json=PERSON))
    return Call([extraction_messages(index)], params)


def tool_call(_: Engine, index: int) -> Call:
    text = f"Forecast {2 + index} days for {CITIES[index % len(CITIES)]}, in celsius."
    return Call([asking(text)], GREEDY, [{"type": "function", "function": FUNCTION}])


def edit(plain: Engine, index: int) -> Call:
    """The prediction is the right reply, with a tenth of its words replaced."""
    messages = asking(f"Write a long essay on the history of {TOPICS[index % len(TOPICS)]}.")
    words = plain.chat(messages, GREEDY, progress=False)[0].outputs[0].text.split(" ")
    rng = random.Random(index)
    starts = range(0, len(words) - WRONG_RUN, WRONG_RUN)
    for start in rng.sample(starts, round(WRONG_SHARE * len(words) / WRONG_RUN)):
        words[start : start + WRONG_RUN] = rng.choices(PROSE[:9000].split(), k=WRONG_RUN)
    return Call([messages], GREEDY.replace(prediction=" ".join(words)))


def chats(count: int) -> Callable[[Engine, int], Call]:
    def call(_: Engine, index: int) -> Call:
        pairs = [(topic, city) for topic in TOPICS for city in CITIES]
        chosen = random.Random(index).sample(pairs, count)
        texts = [f"Tell me a story about {topic} in {city}." for topic, city in chosen]
        params = SamplingParams(temperature=0.8, seed=index, max_tokens=64)
        return Call(list(map(asking, texts)), params)

    return call


CASES = {
    "extraction": extraction,
    "tool": tool_call,
    "edit": edit,
    "chat": chats(1),
    "32-chats": chats(32),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    plain = Engine(arguments.model, max_model_len=1024, speculation="off")
    drafting = Engine(arguments.model, max_model_len=1024)
    for name in arguments.cases:
        ratios = []
        for index in range(1 + arguments.repeats):  # each is another request; the first warms up
            call = CASES[name](plain, index)
            (slow, expected), (fast, found) = call.run(plain), call.run(drafting)
            assert found == expected
            ratios.append(slow / fast)
        del ratios[0]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(ratios):.2f}x ({spread})", flush=True)


if __name__ == "__main__":
    main()
