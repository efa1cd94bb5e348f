"""Quantised safetensors: AWQ, GPTQ, compressed-tensors, FP8, MXFP4 and NVFP4, as weights alone."""
