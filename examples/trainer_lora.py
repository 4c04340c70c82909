"""Fine-tunes a pretrained language model with LoRA on the lines of a file, under Hugging Face's Trainer.

covey run --hosts localhost,desk --sync . -- python trainer_lora.py TEXT_FILE
"""

import argparse
from pathlib import Path

import covey.transformers
import peft
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--out", default="runs/lora")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [line for line in options.text.read_text().splitlines() if line.strip()]
samples = [tokenizer(line, truncation=True, max_length=128) for line in lines]
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
trainer = transformers.Trainer(
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")),
    transformers.TrainingArguments(options.out, per_device_train_batch_size=4, learning_rate=1e-3),
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=samples,
    eval_dataset=samples[:100],
)
covey.transformers.distribute(trainer)  # This line is new.

before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"the loss went from {before:.4f} to {after:.4f}")
