from typing import Any

import torch
from covey import _core, _job
from covey.torch._binding import Binding
from covey.torch._entry import entry_of
from torch import Tensor


class BoundOptimizer(torch.optim.Optimizer):
    """The part of a distributed optimizer that checkpoints and an elastic job's snapshots save and restore."""

    _binding: Binding
    _tracked: list[Any]

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _changing_state(self) -> dict[str, Any]:
        """Returns the state that the caller's code may change between steps, such as learning rates."""
        return {
            "groups": [{key: value for key, value in group.items() if key != "params"} for group in self.param_groups],
            "tracked": [tracked.state_dict() for tracked in self._tracked],
        }

    def _restore(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state["groups"], strict=True):
            group.update(saved)
        for tracked, saved in zip(self._tracked, state["tracked"], strict=False):
            tracked.load_state_dict(saved)

    def _prepare(self) -> None:
        binding = self._binding
        for parameter in self._parameters():
            if (entry := entry_of(parameter)) is None or entry.binding is not binding:
                raise _core.Error(
                    f"{entry.name} has since been distributed with another optimizer"
                    if entry
                    else "the optimizer has a parameter that the model did not have at distribute()"
                )
        binding.notice_changes()
        if isinstance(rate := self.param_groups[0].get("lr"), float | int):  # Reading a tensor could wait for a GPU.
            binding.engine.log("lr", rate)
        _job.stand_in_at_exit(binding.engine)
