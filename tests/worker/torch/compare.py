"""What the tests of whole scripts share: a small model, and ways to compare a run with one process."""

import json

import torch

PATIENCE = 900
"""Seconds. Every worker, and every restart of one, imports a large library and loads a model."""


def gap(found, expected):
    """Returns the largest difference between two dicts of tensors, which must have the same names."""
    assert found.keys() == expected.keys()
    return (
        torch.stack([(found[name] - own).abs().max().float() for name, own in expected.items()]).max().item()
    )


def losses_of(run):
    """Returns each step's loss. Of a step that was done again, the later record counts."""
    records = map(json.loads, (run.out / "metrics.jsonl").read_text().splitlines())
    return list({record["step"]: record["loss"] for record in records if "loss" in record}.values())


def random_llama(folder):
    """Writes a tiny model with a tokenizer of bytes, for a machine that cannot download one."""
    import transformers

    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
