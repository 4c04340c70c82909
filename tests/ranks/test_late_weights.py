"""`overlap_forward` on a slow link. tests/system/test_overlap_forward.py starts these on test hosts."""

import copy

import pytest
from reference import Pair, batch, group, loss

import torch
from torch import nn


class Attention(nn.Module):
    """Its attention reads weights without calling their module, and its block uses its last parameters first."""

    def __init__(self):
        super().__init__()
        self.first, self.block = nn.Linear(6, 64), nn.TransformerEncoderLayer(64, 2, 512, 0, norm_first=True)
        self.unlisted = [self.first.weight]

    def forward(self, x):
        return self.block((x @ self.unlisted[0].T).unsqueeze(0))[0, :, :3]


def are_late(pair):
    """Looks at the weights' memory as it is, without the wait that any use of them begins with."""
    with torch._C.DisableTorchFunctionSubclass():
        both = zip(pair.model.parameters(), pair.expected.parameters(), strict=True)
        return not all(torch.allclose(own, expected, rtol=0, atol=1e-6) for own, expected in both)


def assert_right_though_late(use, dtype=torch.float64, **options):
    pair = Pair(Attention, dtype=dtype, overlap_forward=True, **{"strategy": "allreduce", **options})
    tolerance = 1e-9 if dtype == torch.float64 else 1e-5
    for index in range(10):  # A worker that is held up at the wrong moment finds its weights there already.
        pair.backward(*batch(index), lambda model, x, y: loss(model, x.to(dtype), y))
        pair.step()
        was_late = are_late(pair)
        torch.testing.assert_close(use(pair.model), use(pair.expected), rtol=0, atol=tolerance)
        if group.all_reduce(int(was_late), "max"):
            break
    else:
        pytest.fail("the weights were never late")
    pair.check(tolerance)
    assert options or {type(parameter) for parameter in pair.model.parameters()} == {nn.Parameter}


def forward(model):
    return model(batch(0)[0].to(model.first.weight.dtype))


USES = {
    "forward": forward,
    "deepcopy": lambda model: forward(copy.deepcopy(model)),
    "state_dict": lambda model: {name: tensor.clone() for name, tensor in model.state_dict().items()},
    "data": lambda model: model.block.linear2.weight.data.clone(),
    "in a list": lambda model: torch.cat([model.block.linear2.weight, model.block.linear2.weight]),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_waits_for_the_weights(use):
    assert_right_though_late(USES[use])


def test_in_float32():
    assert_right_though_late(forward, torch.float32)


@pytest.mark.parametrize(
    "layout",
    [
        {"block.norm*": "mirrored", "block.linear2*": "mirrored"},
        {"block.linear1": "sliced-factors", "block.linear2": "sliced-factors"},
        {"block.linear1": "factors"},
    ],
)
def test_beside_layers_that_travel_in_other_ways(layout):
    assert_right_though_late(forward, strategy="auto", layout=layout)


def test_steps_that_follow_each_other_at_once():
    Pair(Attention, strategy="allreduce", overlap_forward=True).train(4).check()
