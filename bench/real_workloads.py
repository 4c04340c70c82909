"""Published architectures, as Hugging Face's `transformers` builds them, with random weights and data.

Each is small enough for a step of a few seconds on one core. `rows` is the global batch. A batch is the model's
keyword arguments, and `model(**batch).loss` is a mean over its rows.
"""

# mypy does not follow imports of transformers, so its classes have no types here.
# mypy: warn-return-any=False

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import transformers as hf

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]


def llama() -> nn.Module:
    """30 M parameters: rotary positions, grouped queries, gated layers, a tied embedding."""
    config = hf.LlamaConfig(
        vocab_size=8192, hidden_size=512, intermediate_size=1536, num_hidden_layers=8, num_attention_heads=8,
        num_key_value_heads=4, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config)


def smollm2() -> nn.Module:
    """SmolLM2-135M, of which only the memory is measured."""
    config = hf.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9,
        num_key_value_heads=3, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config)


def distilgpt2() -> nn.Module:
    """82 M parameters, nearly half in the tied embedding. Its layers are `Conv1D`, not `nn.Linear`."""
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False))


def distilbert() -> nn.Module:
    """67 M parameters, a third in an embedding of which a batch touches little."""
    config = hf.DistilBertConfig(dropout=0, attention_dropout=0, seq_classif_dropout=0)
    return hf.DistilBertForSequenceClassification(config)


def vit() -> nn.Module:
    """ViT-S/16 at 128 pixels: 22 M parameters."""
    config = hf.ViTConfig(
        hidden_size=384, num_attention_heads=6, intermediate_size=1536, image_size=128, num_labels=100
    )
    return hf.ViTForImageClassification(config)


def resnet18() -> nn.Module:
    """At 128 pixels: 11 M parameters, three quarters in the last stage, and batch norm."""
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=100)
    return hf.ResNetForImageClassification(config)


def text(vocabulary: int, length: int) -> Callable[[int], Batch]:
    def batch(rows: int) -> Batch:
        ids = torch.randint(vocabulary, (rows, length))
        return {"input_ids": ids, "labels": ids}

    return batch


def sentences(rows: int) -> Batch:
    return {"input_ids": torch.randint(30522, (rows, 64)), "labels": torch.randint(2, (rows,))}


def images(rows: int) -> Batch:
    return {"pixel_values": torch.randn(rows, 3, 128, 128), "labels": torch.randint(100, (rows,))}


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[int], Batch]
    rows: int


WORKLOADS = {
    "llama": Workload(llama, text(8192, 128), 8),
    "smollm2": Workload(smollm2, text(49152, 32), 2),
    "distilgpt2": Workload(distilgpt2, text(50257, 64), 8),
    "distilbert": Workload(distilbert, sentences, 16),
    "vit": Workload(vit, images, 16),
    "resnet18": Workload(resnet18, images, 32),
}
