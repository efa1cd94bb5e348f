"""The sampler's semantics, one token at a time in float64, and random cases for it."""

import hashlib
import math
import struct

import torch

from microengine import SamplingParams


def mix(x):
    x %= 2**32
    x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
    x = (x ^ x >> 15) * 0x735A2D97 % 2**32
    return x ^ x >> 15


def gumbel_noise(seed, position, tokens):
    key = struct.unpack(
        "<2I", hashlib.blake2b(struct.pack("<2Q", seed % 2**64, 0), digest_size=8).digest()
    )
    low = mix(key[0] + position)
    high = mix(key[1] + mix(low))
    return {
        token: -math.log(-math.log1p(-(mix(mix(token + low) ^ high) + 0.5) / 2**32))
        for token in tokens
    }


def penalized(x, token, params, prompt, output):
    if token in prompt or token in output:
        x = x * params.repetition_penalty if x < 0 else x / params.repetition_penalty
    return (
        x
        - params.frequency_penalty * output.count(token)
        - params.presence_penalty * (token in output)
    )


def kept_logits(logits, params, prompt, output):
    """The scaled logit of each token that may be sampled. A greedy row is left as it is."""
    allowed = set(params.allowed_token_ids or range(len(logits)))
    if len(output) < params.min_tokens:
        allowed -= set(params.stop_token_ids)
    bias = params.logit_bias or {}
    x = {
        t: penalized(logits[t] + bias.get(t, 0), t, params, prompt, output) for t in sorted(allowed)
    }
    x = {token: value for token, value in x.items() if value > -math.inf}
    if not x or params.temperature == 0:
        return x
    best = max(x.values())
    x = {token: (value - best) / params.temperature for token, value in x.items()}
    x = {token: value for token, value in x.items() if math.exp(value) >= params.min_p}
    ranked = sorted(x.values(), reverse=True)
    if 0 < params.top_k < len(ranked):
        ranked = [value for value in ranked if value >= ranked[params.top_k - 1]]
    total, above = math.fsum(map(math.exp, ranked)), 0
    for value in ranked:
        if params.top_p == 1 or above < params.top_p * total:
            floor = value
        above += math.exp(value)
    return {token: value for token, value in x.items() if value >= floor}


def expected_token(logits, params, prompt, output):
    x = kept_logits(logits, params, prompt, output)
    if not x:
        return -1
    if params.temperature == 0:
        return max(x, key=x.get)
    noise = gumbel_noise(params.seed, len(output), x)
    return max(noise, key=lambda token: x[token] + noise[token])


def expected_logprobs(logits, params, prompt, output):
    x = kept_logits(logits, params, prompt, output)
    log_total = torch.tensor(list(x.values()), dtype=torch.float64).logsumexp(0).item()
    return {token: value - log_total for token, value in x.items()}


def random_case(rng, rows, size):
    """Logits with ties and -inf, and for each row its params, prompt and output."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    logits = torch.randn(rows, size, generator=generator) * torch.linspace(0.1, 6, rows)[:, None]
    logits[::3] = logits[::3].round()
    logits[::5, 1::2] = -torch.inf
    cases = []
    for row in logits:
        likely = [*row.topk(min(size, 6)).indices.tolist(), *rng.choices(range(size), k=30)]
        params = SamplingParams(
            seed=rng.getrandbits(70) - 2**69,
            temperature=rng.choice([0, 0.3, 1, 1, 2]),
            top_k=rng.choice([0, 0, 1, 5, 300]),
            top_p=rng.choice([1, 0.931, 0.471, 0.011]),
            min_p=rng.choice([0, 0, 0.021, 0.4, 1]),
            repetition_penalty=rng.choice([1, 0.5, 2]),
            frequency_penalty=rng.choice([0, -1, 1]),
            presence_penalty=rng.choice([0, -2, 0.5]),
            logit_bias=rng.choice(
                [None, {token: rng.choice([-100, -1, 0.25, 3]) for token in likely[::2]}]
            ),
            allowed_token_ids=rng.choice(
                [None, None, likely[2:], rng.choices(range(size), k=size)]
            ),
            min_tokens=rng.choice([0, 20]),
            stop_token_ids=likely[:2],
        )
        cases.append(
            (
                params,
                rng.choices(likely, k=rng.randint(0, 9)),
                rng.choices(likely, k=rng.randint(0, 40)),
            )
        )
    return logits, cases
