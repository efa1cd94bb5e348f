"""Teaches a model to name the larger digit. The engine samples, and transformers trains."""

import argparse
import hashlib
import random
import re

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel

from microengine import Engine, RequestOutput, SamplingParams

NUM_PROBLEMS = 8  # in a step
NUM_REPLIES = 4  # to each problem
TEMPERATURE = 0.9


def reward(reply: str, answer: int) -> float:
    return float(re.findall(r"\d+", reply)[:1] == [str(answer)])


def logprobs_of(model: PreTrainedModel, results: list[RequestOutput]) -> list[torch.Tensor]:
    """Returns the trainer's logprobs of the tokens of each reply."""
    pairs = [(each.prompt_token_ids, reply.token_ids) for each in results for reply in each.outputs]
    # Padding on the right needs no mask, since no token attends to those after it.
    ids = pad_sequence([torch.tensor(prompt + reply) for prompt, reply in pairs], batch_first=True)
    logits = model(ids[:, :-1]).logits / TEMPERATURE
    rows = logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    return [rows[i, len(prompt) - 1 :][: len(reply)] for i, (prompt, reply) in enumerate(pairs)]


def train(engine: Engine, model: PreTrainedModel, num_steps: int, learning_rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate, fused=True)
    sampling = SamplingParams(n=NUM_REPLIES, temperature=TEMPERATURE, max_tokens=4, logprobs=0)
    rng = random.Random(0)
    digest = hashlib.sha256()
    for step in range(1, num_steps + 1):
        problems = [rng.sample(range(10), 2) for _ in range(NUM_PROBLEMS)]
        params = [sampling.replace(seed=rng.getrandbits(32)) for _ in problems]
        prompts = [f"The larger of {a} and {b} is" for a, b in problems]
        results = engine.generate(prompts, params, progress=False)
        replies = [reply for result in results for reply in result.outputs]
        drawn = [entry for reply in replies for entry in reply.logprobs or ()]
        digest.update(repr(drawn).encode())  # every token, and every bit of its logprob

        answers = [max(problem) for problem in problems for _ in range(NUM_REPLIES)]
        rewards = torch.tensor(list(map(reward, [reply.text for reply in replies], answers)))
        groups = rewards.view(NUM_PROBLEMS, NUM_REPLIES)
        advantages = (groups - groups.mean(1, keepdim=True)).flatten()  # over a problem's replies

        logprobs = logprobs_of(model, results)
        loss = -(advantages * torch.stack([each.sum() for each in logprobs])).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        engine.update_weights(model.named_parameters())

        gap = (torch.cat(logprobs).detach() - torch.tensor([each.logprob for each in drawn])).abs()
        gaps = f"mean {gap.mean():.1e} max {gap.max():.1e}"
        print(f"step {step:2}  reward {rewards.mean():.2f}  logprob gap: {gaps}", flush=True)
    print("digest of the rollouts:", digest.hexdigest()[:16])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--dtype", default="float32", help="of the engine; the trainer is float32")
    args = parser.parse_args()

    # Processed logprobs include the temperature, as the trainer's do.
    with Engine(args.model, dtype=args.dtype, logprobs_mode="processed_logprobs") as engine:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        train(engine, model, args.steps, args.learning_rate)


if __name__ == "__main__":
    main()
