"""The derivative of a batch of norms, under autograd and under torch.func."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

type ComputeGradients = Callable[[list[Tensor], list[Tensor]], list[Tensor]]
"""Returns each norm's gradient, from the weights and the tensors saved beside them."""


def chain_gradients(gradients: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    return [gradient * g for gradient, g in zip(gradients, grad.unbind(), strict=True)]


def refuse_second_derivative(*_: Any) -> Any:
    raise NotImplementedError("an l2, 2→∞, 1→2 or Frobenius norm can be differentiated only once")


def attach_gradients(
    norms: Tensor,
    weights: list[Tensor],
    saved: list[Tensor],
    compute: ComputeGradients,
    is_linear: bool,
) -> Tensor:
    """Makes `norms` differentiable: once, or any number of times if they are piecewise linear."""

    def compute_gradients(weights: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
        gradients = compute(detach_all(weights), saved)
        return gradients if is_linear else list(map(_FinalDerivative.apply, gradients, weights))

    return _AttachGradients.apply(compute_gradients, norms, *weights, *saved)


class _AttachGradients(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(compute: ComputeGradients, norms: Tensor, *tensors: Tensor) -> Tensor:
        return norms.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.compute, _, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)  # Activation checkpointing allows only one read.
        weights, others = saved[: len(grad)], saved[len(grad) :]
        return (
            None,
            None,
            *chain_gradients(ctx.compute(weights, others), grad),
            *[None] * len(others),
        )


class _FinalDerivative(Function):
    """A gradient that depends on `weight`, but whose own derivative is not implemented."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, weight: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        refuse_second_derivative()


def detach_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors]
