"""The part of the strategy that tells Lightning of the job's workers, and lets it talk to them."""

import os
from typing import Any

import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.distributed import _sync_ddp
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.rank_zero import rank_zero_only

import torch
from covey import _core, _job
from covey.lightning._metrics import gather_states_whole
from covey.torch import backend
from torch import Tensor


class _Environment(ClusterEnvironment):  # type: ignore[misc]
    """Covey has started the workers, and knows their ranks."""

    creates_processes_externally = True
    main_address, main_port = "", 0  # The workers have met already.

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return _job.init().size

    def global_rank(self) -> int:
        return _job.init().rank

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.global_rank()))

    def node_rank(self) -> int:
        return self.global_rank() - self.local_rank()

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass


class Workers(ParallelStrategy):  # type: ignore[misc]
    is_distributed = True

    def __init__(self) -> None:
        super().__init__(cluster_environment=_Environment())
        rank_zero_only.rank = self.global_rank
        if self.world_size > 1:
            backend.init_over(_job.init())
            gather_states_whole()

    @property
    def root_device(self) -> torch.device:
        device: torch.device = self.parallel_devices[self.local_rank % len(self.parallel_devices)]
        return device

    def setup_environment(self) -> None:
        if len(self.parallel_devices) > 1 and self.world_size == 1 and self.root_device.type == "cpu":
            raise _core.Error(
                f"devices={len(self.parallel_devices)} starts no workers under Covey; "
                f"leave it out, and use covey run -n {len(self.parallel_devices)}"
            )
        self.lightning_module.trainer._accelerator_connector.use_distributed_sampler = False  # It repeats samples.
        super().setup_environment()

    def model_to_device(self) -> None:
        # Moving a pipeline's model, even to where it is, would fetch all its weights.
        if any(tensor.device != self.root_device for tensor in [*self.model.parameters(), *self.model.buffers()]):
            self.model.to(self.root_device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.world_size == 1:
            return tensor
        if reduce_op in ("mean", "avg"):  # Lightning also asks for the mean of whole numbers.
            return _sync_ddp(tensor.clone(), group, "sum") / dist.get_world_size(group)
        return _sync_ddp(tensor, group, reduce_op)

    def barrier(self, name: str | None = None) -> None:
        _job.init().barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        objects = [obj]
        if self.world_size > 1:
            dist.broadcast_object_list(objects, src)
        return objects[0]
