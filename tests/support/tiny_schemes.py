"""Quantises tiny checkpoints with compressed-tensors, and decodes them with transformers."""

import json
import shutil

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tiny_checkpoints import edit_json


def compress(source, target, preset, group_size=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    weights = config.config_groups[preset].weights
    if group_size and weights.group_size:
        weights.group_size = group_size
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, target)
    model.save_pretrained(target)
    compressor.update_config(target)
    return target


@torch.no_grad()
def _calibrate(module):
    arguments = module.quantization_scheme.weights
    weight = module.weight
    rows, columns = [*module.weight_scale.shape, 1][:2]
    if arguments.block_structure:  # the last blocks may be short
        weight = functional.pad(weight, (0, -weight.shape[1] % 128, 0, -weight.shape[0] % 128))
    tiles = weight.view(rows, len(weight) // rows, columns, -1)
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.copy_(overall)
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, overall)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))


def decode(folder):
    """Returns the weights as compressed-tensors decodes them, by name."""
    options = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=options)
    return {name: each for name, each in model.state_dict().items() if name.endswith(".weight")}


def rewrite(source, target, change, quantization_config):
    """Copies a checkpoint with other tensors. `change` takes them all, and returns the new ones."""
    shutil.copytree(source, target)
    tensors = change(load_file(source / "model.safetensors"))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    edit_json(
        target / "config.json", quantization_config=json.loads(json.dumps(quantization_config))
    )
    return target


def as_awq(tensors, group=32):
    """Gives each projection random codes and zeros, with scales that keep its size."""
    generator = torch.Generator().manual_seed(0)

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, generator=generator).int()

    for name in [name for name in tensors if name.endswith("proj.weight")]:
        weight = tensors.pop(name)
        outputs, inputs = weight.shape
        layer = name.removesuffix("weight")
        scales = torch.rand(inputs // group, outputs, generator=generator) + 0.5
        tensors[layer + "qweight"] = words(inputs, outputs // 8)
        tensors[layer + "qzeros"] = words(inputs // group, outputs // 8)
        tensors[layer + "scales"] = (scales * weight.std() / 6.5).half()
    return tensors


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
