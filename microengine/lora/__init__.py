"""LoRA adapters: reading PEFT's folders, and fitting their factors to a loaded model."""
