"""Fine-tunes Hugging Face's distilgpt2 on the lines of a file: covey run -n 2 -- python distilgpt2.py TEXT_FILE"""

import argparse
from pathlib import Path

import covey.torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--out", default="runs/distilgpt2")
options = parser.parse_args()

group = covey.init()
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
lines = [line for line in options.text.read_text().splitlines() if line.strip()]
loader = covey.torch.Loader(
    lines,
    batch_size=8,
    shuffle=True,
    collate_fn=lambda batch: tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt"),
)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
model, optimizer = covey.torch.distribute(model, torch.optim.AdamW(model.parameters(), lr=5e-5), clip_norm=1)

for epoch in loader.epochs(options.epochs):
    mean_loss = covey.Mean()
    for batch in loader:
        # The loss is a mean over tokens, so this worker's gradient is weighted by its number of tokens.
        tokens = int(batch["attention_mask"][:, 1:].sum())
        optimizer.set_samples(tokens)
        if tokens:
            loss = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
            loss.backward()
            mean_loss.add(loss, tokens)
        optimizer.step()
        optimizer.zero_grad()
    result = mean_loss.compute()
    if group.rank == 0:
        print(f"epoch {epoch + 1}: loss {result:.4f}")

if group.rank == 0:
    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
