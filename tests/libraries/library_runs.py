"""Each file here has runs of a library's own loop. A run returns what must be the same with Covey and without.

python FILE plain|STRATEGY FOLDER RUN...
"""

import os
import sys
from pathlib import Path

import transformers as hf

import torch

MODE, FOLDER = sys.argv[1], Path(sys.argv[2])
IS_PLAIN = MODE == "plain"
RANK, WORKERS = (0, 1) if IS_PLAIN else (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
BATCH = 6 // WORKERS  # Each worker's.
VOCABULARY = 61
WIDTH = int(os.environ.get("TEST_WIDTH", 32))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4, "num_hidden_layers": 4}
    config = hf.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, use_cache=False, pad_token_id=0, **sizes)
    return hf.LlamaForCausalLM(config).double()


def bert(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 3}
    sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_labels": VOCABULARY}
    return kind(hf.BertConfig(vocab_size=VOCABULARY, use_cache=False, **sizes)).double()


def texts(count, seed=0):
    """With a batch of 6, 25 of them leave a last batch of one, so some shares are empty."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 14, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(1, VOCABULARY, (length,), generator=generator).tolist()} for length in lengths]


def pad(samples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.where(ids > 0, ids, -100)}


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def own_folder(name):
    """The workers have no disk in common."""
    return str(FOLDER / f"rank{RANK}" / name)


def main(runs):
    hf.logging.disable_progress_bar()
    for name in sys.argv[3:]:
        print("run", name, flush=True)
        torch.save(runs[name](), FOLDER / f"{name}-{RANK}.pt")
