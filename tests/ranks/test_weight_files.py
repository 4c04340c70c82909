"""Models on the meta device are filled from files, and divided first if they fit no worker."""

import json
from functools import partial

import covey.torch
import pipelines as models
import pytest
from pipelines import logged, share, text, token_loss
from reference import RANK, SIZE, assert_like, group

import torch
from torch import nn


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
