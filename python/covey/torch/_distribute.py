from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from covey import _core, _job, _settings
from covey._group import Group
from covey.torch import _ddp, _layers, _meta, _reminder
from covey.torch._binding import Binding
from covey.torch._elastic import Snapshots
from covey.torch._optimizer import FusedOptimizer, Optimizer
from covey.torch._pipeline.passes import Passes
from covey.torch._sliced_state import FUSED, SlicedState
from covey.torch._weights import Weights
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


class _NoSync:
    """A model's `no_sync`. In a copy of the model it does nothing."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return self._optimizer.no_sync()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (contextlib.nullcontext,)


def distribute(
    model: Model,
    optimizer: torch.optim.Optimizer,
    strategy: str = "auto",
    *,
    combine: str = "mean",
    clip_norm: float | None = None,
    sync_batch_norm: bool = False,
    overlap_forward: bool = False,
    shares: Sequence[float] = (),
    mesh: str = "",
    layout: Mapping[str, str] | None = None,
    compression: str | None = None,
    buffers: Mapping[str, str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    group: Group | None = None,
    out: str | os.PathLike[str] = "",
    trace: bool = False,
    **settings: float | str | None,
) -> tuple[Model, Optimizer]:
    """Collective. Changes the model and the optimizer in place, and returns them. All start from rank 0's weights.

    Args:
        strategy: "auto" chooses what to send for each layer. "hybrid" may also split layers, so every rank must then
            run every forward and backward pass. Both may choose a pipeline for a loop that calls `forward_backward`,
            and "pipeline" always does. "allreduce" always sends gradients. docs/strategies.md has the others:
            "reduction-server", "parameter-server", "downpour", "hogwild", "distributed-hogwild", "local-sgd" and
            "federated".
        combine: "mean", weighted by samples; "sum", "min", "max"; or "best", the gradient with the lowest loss.
        clip_norm: Clips the global gradient to this norm, at less cost than `clip_grad_norm_`.
        sync_batch_norm: Takes batch statistics over all workers, which must then all run every pass.
        overlap_forward: Lets new weights from other hosts arrive during the next forward pass.
        shares: Each worker's part of every batch and of the update, in any unit. By default they follow its speed.
        mesh: Named axes over the workers, such as "data:2,model:2" or "data:2,pipeline:2".
        layout: Overrides the planner for the named layers, such as {"fc1": "columns", "fc2": "rows"}.
        compression: Lossy compression of what the workers send, with error feedback. "bfloat16" and "int8" round the
            values. "powersgd" sends a low-rank approximation of each large gradient of two or more dimensions, under
            "auto", "hybrid" and "allreduce". Every worker then keeps those parameters' whole optimizer state.
        buffers: How the workers' changes to the named buffers combine, such as {"*.count": "sum"}: "mean", "sum",
            "min", "max" or "first".
        weights: A folder of plain or sharded safetensors, from which a model on the meta device is filled. Each worker
            reads only what it holds, so the model may be larger than any of them.
        group: By default `covey.init()`.
        out: The folder in which rank 0 records the run, for `covey report` and TensorBoard. By default COVEY_OUT.
        trace: Adds a timeline of all workers, for Perfetto.
        settings: The strategy's own settings, such as `staleness` or `local_steps`. `compression_rank` is the rank of
            PowerSGD's approximation, from 1 to 256 (default 8): a higher one sends more and is more exact.
    """
    _refuse_the_unsupported(model, optimizer)
    _reminder.note_distribute()
    group = group or _job.init()
    original = type(optimizer)
    fused = original in FUSED
    if clip_norm is not None and not clip_norm >= 0:
        raise _core.Error(f"clip_norm is {clip_norm}; it must be above 0, or None for no clipping")
    if not isinstance(layout or {}, Mapping):
        raise _core.Error(f'layout is {layout!r}; it must map names of layers to choices, as in {{"fc1": "columns"}}')
    options = _core.training_options(
        strategy,
        combine,
        (clip_norm or 0) if fused else 0,
        sync_batch_norm,
        list(shares or ()),
        str(mesh or ""),
        [(str(name), str(choice)) for name, choice in (layout or {}).items()],
        str(compression).removeprefix("torch."),
    )
    _settings.apply(options, settings, distribute)
    if not isinstance(buffers or {}, Mapping):
        raise _core.Error(f'buffers is {buffers!r}; it must map names of buffers to rules, as in {{"count": "sum"}}')
    options.buffers = [(str(name), str(rule)) for name, rule in (buffers or {}).items()]
    options.out, options.trace = os.fspath(out or ""), bool(trace)
    batch_norms, has_local_batch_norm = _layers.split_batch_norms(model, synchronise=sync_batch_norm)
    if batch_norms and not options.is_synchronous:
        raise _core.Error(f"synchronised batch norm needs a synchronous strategy, and {strategy} is not one")
    layers = _layers.find_layers(model)
    files = None if weights is None else Weights(weights, model)
    if not files:
        drawn = [layer for layer in layers.values() if isinstance(layer, nn.Linear | nn.Embedding)]
        _meta.make_all_but(model, drawn, speaks=group.rank == 0)
    binding = Binding(
        group,
        model,
        {parameter for members in optimizer.param_groups for parameter in members["params"]},
        layers,
        options,
        steps_with_others=(group.size if options.is_synchronous else float(settings.get("group_size") or 1)) > 1,
        fused=fused,
        has_local_batch_norm=has_local_batch_norm,
        overlap_forward=overlap_forward,
        fills_meta_parameters=files is not None,
    )
    _layers.install(layers.values(), batch_norms, binding)
    group._shares = list(shares or ())
    _ddp.disarm_wrappers()
    if group.size > 1 and group.rank == 0:
        _reminder.watch_optimizers()

    # In place, so that schedulers and other holders of the optimizer keep working.
    optimizer.__class__ = type(original.__name__, (FusedOptimizer if fused else Optimizer, original), {})
    assert isinstance(optimizer, Optimizer)
    attributes = vars(optimizer)
    attributes.pop("step", None)  # A scheduler's wrapper of the old step().
    attributes.update(_binding=binding, _original=original, _clip_norm=clip_norm or 0, _tracked=[])
    attributes["_passes"] = Passes(model, binding, list(layers.values()), needs_every_worker=bool(batch_norms))
    attributes["_step_supports_amp_scaling"] = False  # A gradient scaler must unscale by itself.
    if isinstance(optimizer, FusedOptimizer):
        optimizer._state = SlicedState(FUSED[original], optimizer, binding.engine)
        optimizer._replace_state(attributes.pop("state"))
    optimizer._prepare()
    if files:
        optimizer._passes.plan_for_memory(optimizer._find_trained())
        files.fill(binding.pipeline.holds)
        group.barrier()  # From here on, any worker may fetch the others' weights.
    binding.engine.remember_base()
    group._asynchronous = None if options.is_synchronous else weakref.ref(optimizer)
    if binding.recovery:
        optimizer._snapshots = Snapshots(optimizer, model, binding.recovery, fused=fused)
        group._elastic = weakref.ref(optimizer._snapshots)
    vars(model)["no_sync"] = _NoSync(optimizer)
    return model, optimizer


def _refuse_the_unsupported(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            "distribute() takes a torch.nn.Module and then its torch.optim.Optimizer, "
            f"not a {type(model).__name__} and a {type(optimizer).__name__}"
        )
    if isinstance(optimizer, Optimizer):
        raise _core.Error("this optimizer is distributed already")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise _core.Error("distribute() takes the place of DistributedDataParallel; leave that wrapper out")
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise _core.Error("SparseAdam is not supported, since Covey makes sparse gradients dense; use Adam")
    own = set(model.parameters())
    for members in optimizer.param_groups:
        if members.get("differentiable"):
            raise _core.Error("an optimizer with differentiable=True is not supported")
        if not own.issuperset(members["params"]):
            raise _core.Error("the optimizer has a parameter that the model lacks; put all in one nn.ModuleList")
