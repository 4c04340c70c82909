"""Small models of published architectures, and a loop through `forward_backward` beside one in plain PyTorch."""

import copy

import covey.torch
import transformers as hf
from reference import RANK, SIZE, assert_like, group

import torch
from torch import nn

# Hugging Face's models compute some norms and rotary tables in float32, whatever their type.
NEAR = 1e-6

VOCABULARY = 61


def llama(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 4, "tie_word_embeddings": True, "use_cache": False}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **sizes | changes))


def gpt2(**changes):
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 4, "n_positions": 32, "bos_token_id": 0, "eos_token_id": 0}
    sizes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, **sizes | changes))


ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 4}
ENCODER |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, use_cache=False, **ENCODER))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, num_labels=VOCABULARY, **ENCODER))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 3, "dropout_rate": 0}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, use_cache=False, **sizes)
    return hf.T5ForConditionalGeneration(config)


def text(seed, rows=9):
    """Rows of different lengths, padded to a length that changes from batch to batch."""
    generator = torch.Generator().manual_seed(seed)
    length = 6 + seed * 5 % 7
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": torch.where(mask, ids.roll(1, 1), -100)}


def images(seed, rows=9):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randn(rows, 3, 8, 8, generator=generator).double()
    return {"pixel_values": pixels, "labels": torch.randint(VOCABULARY, (rows,), generator=generator)}


def token_loss(model, batch):
    """The loss is computed here, since Hugging Face's own is in float32."""
    is_needed = getattr(model.config, "is_encoder_decoder", False)
    scores = model(**{name: value for name, value in batch.items() if name != "labels" or is_needed}).logits
    labels = batch["labels"].flatten()
    return nn.functional.cross_entropy(scores.flatten(0, -2), labels), (labels != -100).sum()


def vectors(seed, rows=9):
    generator = torch.Generator().manual_seed(seed)
    return {
        "x": torch.randn(rows, 6, generator=generator).double(),
        "y": torch.randint(3, (rows,), generator=generator),
    }


def row_loss(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


class Block(nn.Module):
    """Its layers are wide enough for Covey to put their weight gradients off."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    """`walk(model, x)` takes the rows through the blocks."""

    def __init__(self, block=Block, walk=None, count=5):
        super().__init__()
        self.first, self.last = nn.Linear(6, 64), nn.Linear(64, 3)
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.walk = walk or in_order

    def forward(self, x):
        return self.last(self.walk(self, self.first(x)))


def in_order(model, x):
    for block in model.blocks:
        x = block(x)
    return x


def share(batch):
    return {name: value.tensor_split(SIZE)[RANK] for name, value in batch.items()}


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01)


class Twins:
    """A distributed model, and the same in one process on the whole batch."""

    def __init__(self, make=Stack, loss=row_loss, batch=vectors, optimizer=sgd, dtype=torch.float64, **options):
        torch.manual_seed(0)
        self.expected, self.loss, self.batch = make().to(dtype), loss, batch
        self.theirs = optimizer(self.expected.parameters())
        model = copy.deepcopy(self.expected)
        options = {"strategy": "pipeline", **options}
        self.model, self.optimizer = covey.torch.distribute(model, optimizer(model.parameters()), **options)

    def backward(self, batch, tolerance=1e-9):
        actual = self.optimizer.forward_backward(lambda rows: self.loss(self.model, rows), share(batch))
        expected = self.loss(self.expected, batch)
        expected = expected[0] if isinstance(expected, tuple) else expected
        expected.backward()
        torch.testing.assert_close(actual, expected.detach().double(), atol=tolerance, rtol=0)

    def step(self):
        for optimizer in (self.optimizer, self.theirs):
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps=3, first=0, tolerance=1e-9):
        for index in range(first, first + steps):
            self.backward(self.batch(index), tolerance)
            self.step()
        return self

    def check(self, tolerance=1e-9):
        assert_like(self.model, self.expected, tolerance)
        return self

    def stages(self):
        """The stages that hold parameters, which are none under data parallelism."""
        return {layer.choice for layer in self.optimizer.plan().layers if layer.choice.startswith("stage")}


def logged(capfd):
    group.barrier()
    return group._core.text_of(0, capfd.readouterr().err)
