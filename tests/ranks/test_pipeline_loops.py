"""Pipelines give the weights of one process, whatever the loop does."""

import copy
from functools import partial

import covey.torch
import peft
import pipelines as models
import pytest
import transformers as hf
from pipelines import NEAR, Block, Stack, Twins, logged, row_loss, share, text, token_loss, vectors
from reference import RANK, SIZE, group
from torch.utils.checkpoint import checkpoint

import torch
from torch import nn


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


def test_conv1d_sends_sufficient_factors():
    make = partial(models.gpt2, n_embd=96)
    twins = Twins(make, token_loss, text, strategy="auto", layout={"*.mlp.c_fc": "factors"}).train().check()
    assert [layer.choice for layer in twins.optimizer.plan().layers].count("factors") == 4
    with pytest.raises(covey.Error, match="is a Conv1D, which can send factors but cannot be split"):
        Twins(make, strategy="hybrid", layout={"*.mlp.c_fc": "columns"})
