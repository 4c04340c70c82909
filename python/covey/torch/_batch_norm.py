"""Batch norm over all workers. PyTorch's own kernels do the work, as if the global moments were constants."""

from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

import torch
from covey import _core
from covey.torch._binding import Binding
from torch import Tensor


def train(layer: _BatchNorm, input: Tensor, binding: Binding, name: str) -> Tensor:
    layer._check_input_dim(input)
    with torch.no_grad():
        mean, variance = torch.zeros(2, input.shape[1], dtype=torch.float64, device="cpu")
        if input.numel():
            wide = input if input.dtype == torch.float64 else input.float()
            mean, variance = torch.stack(torch.batch_norm_update_stats(wide, None, None, 0.0)).double().cpu()
        count = _core.merge_moments(
            binding.group._core, input.numel() // input.shape[1], mean.numpy(), variance.numpy()
        )
        mean, variance = mean.to(input.device), variance.to(input.device)
        tracked, running_mean, running_variance = layer.num_batches_tracked, layer.running_mean, layer.running_var
        if (
            layer.track_running_stats
            and tracked is not None
            and running_mean is not None
            and running_variance is not None
        ):
            tracked += 1
            momentum = 1 / tracked.item() if layer.momentum is None else layer.momentum
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_variance.lerp_((variance * count / (count - 1)).to(running_variance.dtype), momentum)
    output: Tensor = _Normalise.apply(input, layer.weight, layer.bias, mean, variance, count, layer.eps, binding, name)
    return output


def _summing_type(input: Tensor) -> torch.dtype:
    """CUDA's kernels require this dtype for the saved moments, even if they are empty."""
    return torch.promote_types(input.dtype, torch.float32)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
        mean, variance, context.count, context.eps, context.binding, context.layer = rest
        scale = input.new_ones(input.shape[1], dtype=_summing_type(input)) if weight is None else weight
        context.moments = mean, variance
        context.save_for_backward(input, scale)
        return torch.nn.functional.batch_norm(
            input, mean.to(scale.dtype), variance.to(scale.dtype), scale, bias, eps=context.eps
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            results = _Normalise.gradients(context, gradient)
        if not torch.is_grad_enabled():
            return results
        sources = gradient, *context.saved_tensors
        return tuple(one if one is None else _Underivable.apply(context.layer, one, *sources) for one in results)

    @staticmethod
    def gradients(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, scale), (mean, variance), binding = context.saved_tensors, context.moments, context.binding
        of_input, of_weight, of_bias = torch.zeros_like(input), torch.zeros_like(scale), torch.zeros_like(scale)
        if input.numel():
            moments = mean.to(scale.dtype), variance.to(scale.dtype)
            unsaved = scale.new_empty(0, dtype=_summing_type(input)) if input.is_cuda else None
            of_input, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, input, scale, *moments, unsaved, unsaved, False, context.eps, [True] * 3
            )
        binding.begin_pass()
        means = torch.stack([of_bias, of_weight]).double().cpu()
        _core.merge_gradient_sums(binding.group._core, binding.engine.pass_weight(), context.count, means.numpy())
        means = means.to(input.device)

        def per_channel(values: Tensor) -> Tensor:
            return values.to(input.dtype).view(-1, *[1] * (input.dim() - 2))

        # The part of the gradient that flows through the moments.
        inverse = (variance + context.eps).rsqrt()
        of_input.addcmul_(input - per_channel(mean), per_channel(scale * inverse**2 * means[1]), value=-1)
        of_input.sub_(per_channel(scale * inverse * means[0]))
        _, wants_weight, wants_bias, *rest = context.needs_input_grad
        return of_input, of_weight if wants_weight else None, of_bias if wants_bias else None, *[None] * len(rest)


class _Underivable(torch.autograd.Function):
    """Passes a gradient on unchanged, and raises an error if that gradient is differentiated."""

    @staticmethod
    def forward(context: Any, layer: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        context.layer = layer
        return gradient.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        raise _core.Error(
            f"{context.layer} is a synchronised batch norm, which has no second derivative, as a gradient penalty "
            "needs; use LayerNorm or GroupNorm there, or leave sync_batch_norm off"
        )
