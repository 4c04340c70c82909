"""Pipelines give the weights of one process, whatever the model does."""

from functools import partial

import covey.torch
import pipelines as models
import pytest
from pipelines import NEAR, Block, Stack, Twins, images, logged, row_loss, share, text, token_loss, vectors
from reference import RANK, SIZE
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import torch
from torch import nn


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit", "t5"])
def test_published_architectures_with_padded_batches_of_changing_length(name, capfd):
    twins = Twins(getattr(models, name), token_loss, images if name == "vit" else text)
    assert len(twins.train(4, tolerance=NEAR).check(NEAR).stages()) == SIZE
    lines = logged(capfd)
    assert "pipeline for" in lines
    assert "cannot move" not in lines
    assert "slow" not in lines


def test_a_hand_written_model_with_adamw_and_a_scheduler():
    twins = Twins(optimizer=partial(torch.optim.AdamW, lr=0.01))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in (twins.optimizer, twins.theirs)]
    for index in range(4):
        twins.train(1, index)
        for scheduler in schedulers:
            scheduler.step()
    assert len(twins.check().stages()) == SIZE
    torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.theirs.state_dict()["state"])


def test_a_sequential_with_layers_that_work_in_place():
    def make():
        layers = [layer for _ in range(4) for layer in (nn.Linear(200, 200), nn.ReLU(inplace=True))]
        return nn.Sequential(nn.Linear(6, 200), *layers, nn.Linear(200, 3))

    assert len(Twins(make).train().check().stages()) == SIZE


class TwoHalves(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.squash, self.two = nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)

    def forward(self, x):
        x = x + self.squash(self.one(x))
        return self.squash(self.two(x)) + x


def test_a_cut_inside_a_block(capfd):
    """Two blocks can fill three holders only by halves."""
    twins = Twins(partial(Stack, TwoHalves, count=SIZE // 2)).train().check()
    assert len(twins.stages()) == SIZE
    assert SIZE == 2 or "second half" in logged(capfd)


def skipping(model, x):
    """As in a U-Net, early outputs go to late blocks and to the end."""
    kept = []
    for block in model.blocks[:3]:
        kept.append(x := block(x))
    for block in model.blocks[3:]:
        x = block(x + kept.pop())
    return x * kept.pop().sigmoid()


def asking_for_shapes(model, x):
    for block in model.blocks:
        x = block(x)
        x = x.view(x.shape[0], -1).mul_(0.9)
    return x


def dropping_by_value(model, x):
    for index, block in enumerate(model.blocks):
        unused = block(x)
        x = unused if index != 2 else x
    return x


class Skipping(Stack):
    """The gradient of a skip is the very tensor that is also a factor of the wide layer's."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(256, 64)

    def forward(self, x):
        outputs = [self.first(x)]
        for block in self.blocks:
            outputs.append(block(outputs[-1] * 0.9))
        return self.last(sum(outputs[1:-1]) + self.wide(outputs[-1].repeat(1, 4)))


class AddingInPlace(Stack):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Tanh(), nn.Linear(64, 64)), count=8)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x += block(x)
        return self.last(x)


@pytest.mark.parametrize("make", [Skipping, AddingInPlace])
def test_tensors_that_the_driver_shares_or_edits_around_a_visit(make):
    assert len(Twins(make, batch=partial(vectors, rows=96)).train().check().stages()) == SIZE


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


def through_a_custom_function(model, x):
    for block in model.blocks:
        x = Doubled.apply(block(x))
    return x


def checkpointed_by_block(model, x):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def checkpointed_by_run(model, x):
    return checkpoint_sequential([*model.blocks, nn.Tanh(), nn.Tanh()], 1, x, use_reentrant=False) + checkpoint(
        lambda y: y.sin().sin(), x, use_reentrant=False
    )


def checkpointed_whole(model, x):
    return checkpoint(lambda y: models.in_order(model, y.sin()).sin(), x, use_reentrant=False)


@pytest.mark.parametrize(
    "walk",
    [
        skipping,
        asking_for_shapes,
        dropping_by_value,
        through_a_custom_function,
        checkpointed_by_block,
        checkpointed_by_run,
        checkpointed_whole,
    ],
)
def test_code_between_the_blocks(walk):
    assert len(Twins(partial(Stack, walk=walk)).train().check().stages()) == SIZE


class Leaking(Block):
    def forward(self, x):
        self.penalty = self.up(x).square().mean(1, keepdim=True)
        return super().forward(x)


class Passing(Block):
    def forward(self, x, state=None):
        return super().forward(x)


def sharing():
    model = Stack(count=2)
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


def hooked():
    model = Stack(count=1)
    model.blocks[0].up.register_forward_hook(lambda _, __, output: None)
    return model


def through_an_attribute(model, x):
    model.early = x
    return models.in_order(model, x) + model.early


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def first_with(block, walk):
    return partial(Stack, block, walk, 1)


OBSTACLES = {
    "keeps state in an attribute": first_with(Leaking, lambda m, x: m.blocks[0](x) + m.blocks[0].penalty),
    "has a weight that other code reads": first_with(Block, lambda m, x: m.blocks[0](x) * m.blocks[0].norm.weight),
    "takes or returns a object": first_with(Passing, lambda m, x: m.blocks[0](x, object())),
    "is called more than once": first_with(Block, lambda m, x: m.blocks[0](m.blocks[0](x))),
    "use_reentrant=True": first_with(Block, lambda m, x: checkpoint(m.blocks[0], x, use_reentrant=True)),
    "shares a parameter": sharing,
    "has a hook on one of its layers": hooked,
    "that micro-batches would share": partial(Stack, walk=through_an_attribute),
    "changes the buffer blocks.0.calls": partial(Stack, Counting),
    "is a batch norm in training mode": lambda: Stack(lambda: nn.BatchNorm1d(64)),
    "calls no member of a ModuleList": partial(nn.Linear, 6, 3),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_model_that_cannot_be_cut_says_why_and_still_trains(reason, capfd):
    twins = Twins(OBSTACLES[reason])
    twins.backward(vectors(0), 1 if "batch norm" in reason else 1e-9)
    twins.step()
    assert len(twins.stages()) <= 1
    assert reason in logged(capfd)
    if "batch norm" not in reason or twins.stages():
        twins.train(2, 1).check()


def test_a_backward_pass_inside_the_function_is_exact_from_the_start_and_refused_later():
    def penalised(model, batch):
        x = batch["x"].clone().requires_grad_()
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    Twins(loss=penalised).train().check()
    twins = Twins().train(1)
    with pytest.raises(covey.Error, match="cannot pass through other stages"):
        twins.optimizer.forward_backward(partial(penalised, twins.model), share(vectors(0)))


def test_a_second_optimizer_is_not_stepped_on_gradients_that_were_weighed_for_the_first():
    first, second = Twins(models.gpt2, token_loss, text, strategy="allreduce"), Twins(strategy="allreduce")

    def both(batch):
        loss, count = token_loss(first.model, batch)
        return loss + second.model(torch.ones(1, 6).double()).sum(), count

    first.optimizer.forward_backward(both, share(text(0)))
    with pytest.raises(covey.Error, match="gradients from another optimizer's forward_backward"):
        second.optimizer.step()
    second.model.zero_grad()
    second.train(2).check()


def test_forward_in_inference_mode_with_dropout_and_attentions(capfd):
    twins = Twins(partial(models.gpt2, attn_implementation="eager"), token_loss, text).train(1)
    own = share(text(1, 12))["input_ids"]

    @torch.inference_mode()
    def masks(ids):
        return nn.functional.dropout(twins.model(ids).logits)

    assert not torch.equal(twins.optimizer.forward(masks, own), twins.optimizer.forward(masks, own))
    attentions = twins.optimizer.forward(lambda ids: twins.model(ids, output_attentions=True).attentions, own)
    torch.testing.assert_close(attentions, twins.expected(own, output_attentions=True).attentions)
    assert "a hook looks inside it" in logged(capfd)
    with pytest.raises(covey.Error, match="returned a number"):
        twins.optimizer.forward(len, own)
    twins.train(2, 1).check()


def test_keys_in_another_order_and_strided_labels():
    twins, batch = Twins(), vectors(0, SIZE)
    own = share(batch | {"y": batch["y"].repeat(3, 1).T.contiguous()[:, -1]})
    twins.optimizer.forward_backward(partial(row_loss, twins.model), dict(reversed(own.items())) if RANK else own)
    row_loss(twins.expected, batch).backward()
    twins.step()
    twins.check()


def test_a_setting_that_rules_a_pipeline_out_is_named(capfd):
    assert not Twins(strategy="auto", shares=[1] * SIZE).train(1).stages()
    assert "the job gets no pipeline, since shares are given" in logged(capfd)


def test_one_workers_obstacle_holds_for_all(monkeypatch, capfd):
    monkeypatch.setattr("covey.torch._pipeline.thread_state.CAN_READ_HOOKS", RANK != 1)
    assert not Twins().train(2).check().stages()
    assert "the job gets no pipeline, since that needs PyTorch 2.8" in logged(capfd)


def test_pytorchs_encoder_is_evaluated_with_a_padding_mask():
    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True), 4)

    def first_token(model, batch):
        x = batch["x"][:, None].repeat(1, 3, 1)
        return model(x, src_key_padding_mask=(torch.arange(3) == 2).expand(len(x), 3))[:, 0]

    twins = Twins(make, lambda *arguments: first_token(*arguments).pow(3).mean()).train(2).check()
    for model in (twins.model, twins.expected):
        model.eval()
    own = share(vectors(3))
    actual = twins.optimizer.forward(partial(first_token, twins.model), own)
    torch.testing.assert_close(actual, first_token(twins.expected, own))


def test_a_cache_keeps_a_model_out_and_the_line_gives_the_cure(capfd):
    Twins(partial(models.llama, use_cache=True), token_loss, text).train(tolerance=NEAR).check(NEAR)
    assert "pass use_cache=False" in logged(capfd)


def test_a_function_that_begins_to_read_a_held_weight_or_to_change_a_block_stays_exact(capfd):
    class Scaled(Block):
        factor = 1

        def forward(self, x):
            return super().forward(x) * self.factor

    def reading(model, batch):
        return row_loss(model, batch) + sum(block.up.weight.square().mean() for block in model.blocks)

    def changing(model, batch):
        for block in model.blocks:
            block.factor = 0.5
        loss = row_loss(model, batch)
        for block in model.blocks:
            del block.factor
        return loss

    twins = Twins(partial(Stack, Scaled)).train(1)
    twins.loss = reading
    twins.train(2).check()
    assert "which another stage holds" in logged(capfd)
    if SIZE == 2:
        twins.loss = changing
        twins.train(2).check()
        assert "the function changes its attributes" in logged(capfd)
