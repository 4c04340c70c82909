"""Fine-tunes the pretrained GPT-2 on the lines of a file, as a pipeline in which no worker need hold all of it.

covey run --hosts localhost,desk --sync . -- python gpt2_pipeline.py TEXT_FILE
"""

import argparse
from pathlib import Path

import covey.torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import torch
from torch import Tensor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--out", default="runs/gpt2")
options = parser.parse_args()

folder = snapshot_download(options.model, allow_patterns=["config.json", "model*.safetensors*"])
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
loader = covey.torch.Loader(
    [line for line in options.text.read_text().splitlines() if line.strip()],
    batch_size=8,
    shuffle=True,
    collate_fn=lambda lines: tokenizer(lines, padding=True, truncation=True, max_length=128, return_tensors="pt"),
)
with torch.device("meta"):  # The model takes no memory until distribute() fills it from the folder.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
adamw = torch.optim.AdamW(model.parameters(), lr=5e-5)
model, optimizer = covey.torch.distribute(model, adamw, "pipeline", weights=folder, clip_norm=1)


def loss_of(batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model(**batch, labels=labels, use_cache=False).loss, batch["attention_mask"][:, 1:].sum()


for epoch in loader.epochs(options.epochs):
    losses = []
    for batch in loader:
        losses.append(optimizer.forward_backward(loss_of, batch))
        optimizer.step()
        optimizer.zero_grad()
    if covey.init().rank == 0:
        print(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.4f}")

covey.torch.save(options.out, model, optimizer, loader)
if covey.init().rank == 0:  # With these beside it, from_pretrained() opens the checkpoint.
    model.config.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
