"""Answers a file of prompts on Ray Data: python configs/ray_data.py PROMPTS.jsonl OUTPUT_FOLDER"""

import sys

import ray.data

from microengine import SamplingParams
from microengine.ray import generate

source, target = sys.argv[1:]
params = SamplingParams(temperature=0.7, max_tokens=64, seed=1)

prompts = ray.data.read_json(source)
replies = generate(prompts, params=params, num_replicas=2, num_kv_blocks=2048)
replies.write_json(target)
