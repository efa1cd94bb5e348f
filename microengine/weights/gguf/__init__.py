"""GGUF, llama.cpp's format, which holds a model's config, tokenizer and weights in one file."""
