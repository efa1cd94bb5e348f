"""Gives a GGUF file's chat prompts the BOS and EOS that llama.cpp gives them.

transformers leaves those tokens to the template. llama.cpp takes off any that the template wrote at
the ends of the prompt, and then adds the ones that the file asks for.
"""


def with_special_tokens(template: str, adds_bos: bool, adds_eos: bool) -> str:
    """Returns a template that writes the same text, with exactly one of each such token."""
    if not adds_bos and not adds_eos:
        return template
    prompt = "whole_prompt"
    if adds_bos:
        prompt = f"(bos_token ~ {prompt}.removeprefix(bos_token))"
    if adds_eos:
        prompt = f"({prompt}.removesuffix(eos_token) ~ eos_token)"

    # Jinja drops a template's last newline, and the newline after a tag. "+" keeps spaces.
    body = template.removesuffix("\n").removesuffix("\r")
    return "{% set whole_prompt %}\n" + body + "{%+ endset %}{{ " + prompt + " }}"
