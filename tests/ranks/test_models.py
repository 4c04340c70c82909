"""Real models against one plain process."""

from functools import partial

import covey.torch
import pytest
from reference import SIZE, Pair, batch, loss, net
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, ResNetConfig, ResNetForImageClassification
from workloads import WORKLOADS

import torch
from torch import nn, optim


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_reference_workloads(name):
    pair = Pair(WORKLOADS[name].model, partial(optim.AdamW, lr=1e-4, eps=1e-6))
    for _ in range(3):
        x, y = WORKLOADS[name].batch(5)
        x = x.double() if x.is_floating_point() else x
        pair.backward(x, y.view(5, -1), lambda model, x, y: loss(model, x, y.flatten()))
        pair.step()
    pair.check()


def test_resnet18_with_synchronised_batch_norm():
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
    pair = Pair(
        lambda: ResNetForImageClassification(config).to(memory_format=torch.channels_last), sync_batch_norm=True
    )
    for _ in range(2):
        x, y = torch.randn(7, 3, 32, 32).double(), torch.randint(10, (7,))
        pair.backward(x, y, lambda model, x, y: model(x, labels=y).loss)
        pair.step()
    pair.check(1e-7)


def test_distilgpt2_on_unevenly_padded_text():
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    collate = partial(tokenizer, padding=True, return_tensors="pt")
    lines = [
        "One machine.",
        "Then a second one joins, and the two of them train together all day.",
        "It is faster now, they say.",
    ] * 2
    lines += ["A last and lonely line."]

    def backward(model, tokens):
        model(**tokens, labels=tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)).loss.backward()

    pair = Pair(lambda: AutoModelForCausalLM.from_pretrained(name).eval(), partial(optim.SGD, lr=1e-3), torch.float32)
    before = pair.expected.lm_head.weight.clone()
    for index, tokens in enumerate(covey.torch.Loader(lines, 3, collate_fn=collate)):
        pair.optimizer.set_samples(tokens["attention_mask"][:, 1:].sum())
        if len(tokens["input_ids"]):
            backward(pair.model, tokens)
        backward(pair.expected, collate(lines[3 * index :][:3]))
        pair.step()
    pair.check(2e-6)
    assert (pair.model.lm_head.weight - before).abs().max() > 1e-3


@pytest.mark.parametrize("first", ["distribute", "compile"])
def test_torch_compile(first, folder):
    def make():
        return nn.Sequential(net(), nn.BatchNorm1d(3))

    pair = Pair(make, sync_batch_norm=True)
    if first == "compile":
        model = make().double()
        model.load_state_dict(pair.expected.state_dict())
        fresh = type(pair.theirs)(model.parameters(), **pair.theirs.defaults)
        pair.model, pair.optimizer = covey.torch.distribute(
            torch.compile(model, backend="aot_eager"), fresh, sync_batch_norm=True
        )
    else:
        pair.model = torch.compile(pair.model)
    for index in range(3):
        pair.backward(*batch(index, 2 * SIZE))
        pair.step()
    covey.torch.save(folder, pair.model, pair.optimizer)
    covey.init().barrier()
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(pair.expected.state_dict()))
