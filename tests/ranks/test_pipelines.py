"""Pipelines give the weights of one process, whatever the model and the loop do."""

import copy
import json
from functools import partial

import covey.torch
import peft
import pipelines as models
import pytest
import transformers as hf
from pipelines import Block, Stack, Twins, images, row_loss, share, text, token_loss, vectors
from reference import RANK, SIZE, assert_like, group
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import torch
from torch import nn

# These libraries compute some norms and rotary tables in float32, whatever the model's type.
NEAR = 1e-6


def logged(capfd):
    group.barrier()
    return group._core.text_of(0, capfd.readouterr().err)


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


@pytest.mark.parametrize("how", ["clip_norm", "clip_grad_norm_", "clip_grad_value_"])
def test_clipping_counts_a_tied_weight_once(how):
    twins = Twins(models.gpt2, token_loss, text, clip_norm=0.3 if how == "clip_norm" else None)
    for index in range(3):
        twins.backward(text(index))
        clip = getattr(nn.utils, "clip_grad_norm_" if how == "clip_norm" else how)
        expected = clip(twins.expected.parameters(), 0.3 if "norm" in how else 0.01)
        if how != "clip_norm":
            torch.testing.assert_close(clip(twins.model.parameters(), 0.3 if "norm" in how else 0.01), expected)
            assert twins.optimizer._binding.engine.gradients_are_reduced() == (how == "clip_grad_value_")
        twins.step()
        assert how != "clip_norm" or twins.optimizer.gradient_norm == pytest.approx(expected.item())
    twins.check()


def test_one_worker_may_read_the_gradients_alone():
    twins = Twins().train(1)
    twins.backward(vectors(1))
    for ours, theirs in zip(twins.model.parameters(), twins.expected.parameters(), strict=True) if RANK == 1 else ():
        torch.testing.assert_close(ours.grad.norm(), theirs.grad.norm())
        torch.testing.assert_close(ours.grad.clone(), theirs.grad)
    twins.step()
    twins.train(1).check()


@pytest.mark.parametrize("strategy", ["pipeline", "auto", "allreduce", "reduction-server", "parameter-server"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_calls_and_plain_passes_add_up_with_counts_and_empty_shares(strategy, set_to_none):
    twins = Twins(models.gpt2, token_loss, text, strategy=strategy)
    for index in range(3):
        for rows in (7, 1, 4):
            twins.backward(text(index + rows, rows))
        for model in (twins.model, twins.expected) if index == 1 else ():
            model.transformer.h[1].mlp.c_fc.weight.square().sum().backward()
        for optimizer in (twins.optimizer, twins.theirs):
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    twins.check()


@pytest.mark.parametrize("strategy", ["pipeline", "auto"])
def test_rows_that_count_for_nothing(strategy):
    twins = Twins(models.gpt2, token_loss, text, strategy=strategy)
    batch = text(1)
    batch["labels"][:5] = -100
    twins.backward(batch)
    twins.step()
    nothing = twins.optimizer.forward_backward(partial(token_loss, twins.model), share(text(0, 0)))
    assert nothing.isnan()
    twins.optimizer.step()
    twins.train(1).check()


def test_shares_that_are_padded_to_different_lengths():
    twins, shares = Twins(models.gpt2, token_loss, text), [text(rank, 2 + rank) for rank in range(SIZE)]
    twins.optimizer.forward_backward(partial(token_loss, twins.model), hf.BatchEncoding(shares[RANK]))
    losses = [token_loss(twins.expected, one) for one in shares]
    (sum(loss * count for loss, count in losses) / sum(count for _, count in losses)).backward()
    twins.step()
    twins.check()


@pytest.mark.parametrize("strategy", ["hogwild", "local-sgd", "downpour", "distributed-hogwild", "federated"])
def test_the_asynchronous_strategies_learn(strategy):
    torch.manual_seed(0)
    model, batch = Stack(count=1).double(), vectors(0, 12)
    settings = {"local_steps": 2} if strategy in ("local-sgd", "federated") else {}
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0.05), strategy, **settings)
    before = row_loss(model, batch).item()
    for _ in range(12):
        assert optimizer.forward_backward(partial(row_loss, model), share(batch)).isfinite()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.join()
    assert row_loss(model, batch).item() < before


def test_an_optimizer_that_the_framework_runs(capfd):
    Twins(optimizer=torch.optim.Adadelta).train().check()
    assert "send their gradients to every worker" in logged(capfd)


def test_frozen_layers_that_thaw_and_lora():
    def frozen():
        model = Stack()
        for module in (model.first, *model.blocks[:3]):
            module.requires_grad_(False)
        return model

    twins = Twins(frozen).train(2).check()
    for model in (twins.model, twins.expected):
        model.requires_grad_()
    twins.train(2).check()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    twins = Twins(lambda: peft.get_peft_model(models.llama(), config), token_loss, text)
    assert len(twins.train(tolerance=NEAR).check(NEAR).stages()) == SIZE


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_hugging_faces_activation_checkpointing(is_reentrant):
    def make():
        model = models.gpt2(n_embd=96)
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": is_reentrant})
        return model

    assert len(Twins(make, token_loss, text).train().check().stages()) == SIZE


def test_dropout_differs_between_rows_stages_and_steps_and_repeats_under_checkpointing():
    """A block's output is its weight times a mask, so its gradient shows the mask of the backward pass."""

    class Masking(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(64))

        def forward(self, x):
            return torch.cat([x, nn.functional.dropout(self.weight.expand(len(x), 64))], 1)

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.ends = nn.ModuleList(Masking() for _ in range(4)), nn.ModuleDict({"last": Masking()})

        def forward(self, x):
            return checkpoint(lambda y: self.ends["last"](models.in_order(self, y)), x, use_reentrant=False)

    model, outputs = Whole(), []
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0), "pipeline")

    def loss(x):
        outputs.append(masks := model(x))
        return masks.square().sum() / len(x)

    state, seen = torch.get_rng_state(), []
    for step in range(3):
        outputs.clear()
        optimizer.forward_backward(loss, torch.zeros(2, 0))
        gradients = torch.cat([parameter.grad for parameter in model.parameters()])
        if step > 0 and outputs:  # The first step's outputs include the rehearsal's.
            masks = torch.cat(outputs).detach()
            torch.testing.assert_close(gradients, 2 * masks.square().mean(0))
            seen += [tuple(mask) for mask in masks.view(-1, 64).tolist()]
        optimizer.step()
        optimizer.zero_grad()
    assert group.all_reduce(len(set(seen))) == 2 * 2 * SIZE * 5
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("how", ["inside", "outside", "weights"])
def test_autocast_and_bfloat16(how):
    def loss(model, batch):
        with torch.autocast("cpu", enabled=how == "inside") if how != "outside" else torch.enable_grad():
            scores = model(batch["x"].to(model.first.weight.dtype))
        assert scores.dtype == torch.bfloat16
        return nn.functional.cross_entropy(scores.float(), batch["y"])

    twins = Twins(loss=loss, dtype=torch.bfloat16 if how == "weights" else torch.float32)
    for index in range(2):
        with torch.autocast("cpu", enabled=how == "outside"):
            twins.backward(vectors(index), 0.05)
        twins.step()
    assert len(twins.check(0.02 if how == "weights" else 0.003).stages()) == SIZE
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("strategy", ["pipeline", "auto"])
def test_forward_returns_each_workers_own_rows(strategy):
    twins = Twins(models.gpt2, token_loss, text, strategy=strategy).train(2)
    for model in (twins.model, twins.expected):
        model.eval()

    def scores(model, batch):
        output = model(batch["input_ids"], output_hidden_states=True)
        return {"scores": output.logits, "inner": [output.hidden_states[2]]}, output.logits.mean()

    for rows in (11, 1):
        own = share(text(5, rows))
        actual = twins.optimizer.forward(partial(scores, twins.model), own)
        with torch.no_grad():
            torch.testing.assert_close(actual, scores(twins.expected, own) if len(own["labels"]) else None)


@pytest.mark.parametrize("alone", [0, 1])
def test_one_rank_alone_calls_the_model_generates_and_saves(alone, folder):
    twins = Twins(models.gpt2, token_loss, text)
    for index in range(2):
        twins.train(1, index)
        if alone != RANK:
            continue
        ids = text(0)["input_ids"][:2, :2]
        torch.testing.assert_close(twins.model(ids).logits, twins.expected(ids).logits)
        generate = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
        assert torch.equal(twins.model.generate(ids, **generate), twins.expected.generate(ids, **generate))
        twins.model.save_pretrained(folder)
        saved = hf.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float64)
        torch.testing.assert_close(saved.state_dict(), twins.expected.state_dict())
        torch.testing.assert_close(copy.deepcopy(twins.model).state_dict(), twins.expected.state_dict())
    twins.check()


def test_weights_that_every_worker_edits():
    twins = Twins()
    for index in range(3):
        twins.train(1, index)
        if index % SIZE == RANK:  # One worker finishes its edit before the others begin.
            edit(twins.model)
        group.barrier()
        if index % SIZE != RANK:
            edit(twins.model)
        edit(twins.expected)
        twins.check()


def edit(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


@pytest.mark.parametrize(("saver", "loader"), [("pipeline", "allreduce"), ("allreduce", "pipeline")])
def test_checkpoints_do_not_depend_on_the_plan(saver, loader, folder):
    def make():
        return nn.Sequential(
            nn.Unflatten(1, (1, 2, 3)),
            *(nn.Conv2d(1 if index == 0 else 4, 4, 3, padding=1) for index in range(4)),
            nn.Flatten(),
            nn.Linear(24, 3),
        ).to(memory_format=torch.channels_last)

    adam = partial(torch.optim.Adam, lr=0.01)
    first = Twins(make, optimizer=adam, strategy=saver).train(2)
    covey.torch.save(folder, first.model, first.optimizer)
    second = Twins(make, optimizer=adam, strategy=loader).train(1, 7)
    covey.torch.load(folder, second.model, second.optimizer)
    second.expected, second.theirs = first.expected, first.theirs
    second.check().train(2, 2).check()


def test_a_mesh_replicates_a_pipeline():
    replicas = 2 if SIZE == 4 else 1
    twins = Twins(models.gpt2, token_loss, text, strategy="auto", mesh=f"data:{replicas},pipeline:{SIZE // replicas}")
    twins.train(2)
    for rows in (9, 1):
        twins.backward(text(3, rows))
        for model in (twins.model, twins.expected):
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        twins.step()
    assert len(twins.check().stages()) == SIZE // replicas


@pytest.mark.parametrize("where", ["function", "block"])
def test_an_error_reaches_every_worker_and_the_loop_can_go_on(where):
    class Picky(Block):
        def forward(self, x):
            if not x.isfinite().all():
                raise ValueError("a bad row")
            return super().forward(x)

    def loss(model, batch):
        if where == "function" and not batch["x"].isfinite().all():
            raise ValueError("a bad row")
        return row_loss(model, batch)

    twins, bad = Twins(partial(Stack, Picky), loss).train(1), vectors(1)
    bad["x"][-1] = torch.nan
    with pytest.raises((ValueError, covey.Error), match="a bad row"):
        twins.optimizer.forward_backward(partial(loss, twins.model), share(bad))
    twins.optimizer.zero_grad()
    twins.train(2).check()


def test_a_gradient_that_is_not_finite_skips_the_update_on_all_stages():
    twins, bad = Twins().train(1), vectors(1)
    bad["x"][-1] = torch.nan
    twins.optimizer.forward_backward(partial(row_loss, twins.model), share(bad))
    twins.optimizer.step()
    assert not twins.optimizer.applied
    twins.optimizer.zero_grad()
    twins.train(1).check()


@pytest.mark.parametrize(
    ("batch", "result", "message"),
    [
        ((torch.ones(2), torch.ones(3)), None, "these have 2 and 3 rows"),
        ((torch.ones(2), ["a", "b"]), None, "a list of str"),
        ((3,), None, "there is none"),
        ((torch.ones(2, requires_grad=True),), None, "requires a gradient"),
        ((torch.ones(2),), torch.ones(2), r"a tensor of shape \[2\]"),
        ((torch.ones(2),), (torch.ones(()), -1), "the count -1"),
    ],
)
def test_bad_batches_and_results_are_named(batch, result, message):
    with pytest.raises(covey.Error, match=message):
        Twins(strategy="auto").optimizer.forward_backward(lambda *_: result, *batch)


def on_meta(make):
    with torch.device("meta"):
        return make()


def saved_model(make, folder, **options):
    torch.manual_seed(0)
    model = make()
    if RANK == 0:
        model.save_pretrained(folder, **options)
    group.barrier()
    return model


@pytest.mark.parametrize(("name", "is_sharded"), [("llama", True), ("gpt2", False)])
def test_a_model_on_the_meta_device_is_filled_from_files(name, is_sharded, folder):
    make = getattr(models, name)
    expected = saved_model(make, folder, max_shard_size="20KB" if is_sharded else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == is_sharded
    model = on_meta(make)
    covey.torch.distribute(model, models.sgd(model.parameters()), weights=folder)
    assert_like(model, expected, 0)
    torch.testing.assert_close(token_loss(model, text(0)), token_loss(expected, text(0)))


def wide_llama():
    return models.llama(hidden_size=256, intermediate_size=512, num_hidden_layers=8)


def test_a_model_that_fits_no_worker_is_divided_before_it_is_loaded(folder, monkeypatch, capfd):
    expected = saved_model(wide_llama, folder / "weights", max_shard_size="5MB")
    needed = 3 * sum(parameter.nbytes for parameter in expected.parameters()) / 2**20
    monkeypatch.setenv("COVEY_MEMORY", str(needed / SIZE * 0.9))
    with pytest.raises(covey.Error, match=r"the model needs 56\.9 MB .* the workers can spare .* add workers"):
        covey.torch.distribute(model := on_meta(wide_llama), models.sgd(model.parameters()), weights=folder / "weights")

    monkeypatch.setenv("COVEY_MEMORY", str(needed / SIZE * 1.5))
    model, theirs = on_meta(wide_llama), models.sgd(expected.parameters())
    _, optimizer = covey.torch.distribute(model, models.sgd(model.parameters()), weights=folder / "weights")
    assert "pipeline for" in logged(capfd)
    for index in range(2):
        optimizer.forward_backward(partial(token_loss, model), share(text(index)))
        token_loss(expected, text(index))[0].backward()
        for trained, stepper in ((model, optimizer), (expected, theirs)):
            nn.utils.clip_grad_norm_(trained.parameters(), 1)
            stepper.step()
            stepper.zero_grad()
    with torch.no_grad():
        torch.testing.assert_close(token_loss(model, text(0)), token_loss(expected, text(0)))
        torch.testing.assert_close(*(nn.utils.parameters_to_vector(one.parameters()) for one in (model, expected)))
    with pytest.raises(covey.Error, match=r"too large for one worker.*covey\.torch\.save"):
        model.state_dict()
    covey.torch.save(folder / "run", model, optimizer)
    covey.torch.load(folder / "run", model, optimizer)
    covey.torch.load(folder / "run", loaded := wide_llama())
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("empty", "has neither model.safetensors nor"),
        ("index", "is not JSON with a weight_map"),
        ("shard", "cannot open .*absent.safetensors"),
        ("cut", "does not lie within its file"),
        ("deeper", "has no tensor for model.layers.4"),
        ("wider", r"with the shape \[48, 32\]"),
        ("real", "was built under"),
    ],
)
def test_weights_that_do_not_fit_the_model_are_refused(damage, message, tmp_path):
    models.llama().save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-9])
    if damage in ("empty", "index", "shard"):
        file.unlink()
    if damage in ("index", "shard"):
        index = {"weight_map": {"a": "absent.safetensors"}} if damage == "shard" else [1]
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    changes = {"deeper": {"num_hidden_layers": 5}, "wider": {"intermediate_size": 64}}.get(damage, {})
    model = models.llama() if damage == "real" else on_meta(partial(models.llama, **changes))
    with pytest.raises(covey.Error, match=message):
        covey.torch.distribute(model, models.sgd(model.parameters()), weights=tmp_path)


def test_conv1d_sends_sufficient_factors():
    make = partial(models.gpt2, n_embd=96)
    twins = Twins(make, token_loss, text, strategy="auto", layout={"*.mlp.c_fc": "factors"}).train().check()
    assert [layer.choice for layer in twins.optimizer.plan().layers].count("factors") == 4
    with pytest.raises(covey.Error, match="is a Conv1D, which can send factors but cannot be split"):
        Twins(make, strategy="hybrid", layout={"*.mlp.c_fc": "columns"})
