"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's preconditioner."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgm.config.checks import check_setting

Bases = Sequence[Tensor | None]
"""An orthogonal matrix for each axis of a tensor, or None for an axis that is not rotated."""


class SOAP(Optimizer):
    """Adam on gradients that are rotated, along each axis of a weight, to be uncorrelated.

    Neighbouring pixels are so strongly correlated that Adam learns fine detail slowly. SOAP costs a few
    matrix products for each weight, and needs far fewer steps. It needs whole weights, so ZeRO stage 0.

    Its state is tensors and numbers only, which a checkpoint can hold.

    Args:
        params: The parameters, or groups of them. A kernel's taps count as one axis. Vectors get plain Adam.
        lr: The learning rate.
        betas: The decays of the gradient's mean, and of its squares and covariances.
        eps: Added to the denominator.
        weight_decay: Decoupled, as in AdamW.
        precondition_frequency: The steps between updates of the eigenvectors.
        max_precondition_dim: Longer axes are not rotated. An axis of length n takes two n x n matrices.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-12,
        weight_decay: float = 0.0,
        precondition_frequency: int = 40,
        max_precondition_dim: int = 2048,
    ) -> None:
        options: dict[str, Any] = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in options.items():
            check_setting(value >= 0, f"SOAP's {name}", value, "at least 0")
        check_setting(all(0 <= beta < 1 for beta in betas), "SOAP's betas", betas, "in [0, 1)")
        check_setting(
            precondition_frequency >= 1, "precondition_frequency", precondition_frequency, "at least 1"
        )
        options |= {
            "betas": betas,
            "precondition_frequency": precondition_frequency,
            "max_precondition_dim": max_precondition_dim,
        }
        super().__init__(params, options)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient. A matrix's first step only finds its eigenvectors."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _update(parameter, parameter.grad, self.state[parameter], group)


def _update(parameter: Tensor, gradient: Tensor, state: dict[str, Any], options: dict[str, Any]) -> None:
    gradient = (gradient.flatten(2) if gradient.ndim > 3 else gradient).squeeze()
    lengths = gradient.shape if gradient.ndim > 1 else ()
    axes = [axis for axis, length in enumerate(lengths) if length <= options["max_precondition_dim"]]
    beta1, beta2 = options["betas"]
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
        for axis in axes:
            rows = _unfolded(gradient, axis)
            state[f"covariance_{axis}"] = covariance = (1 - beta2) * rows @ rows.T
            # float32 may not converge on a matrix of such low rank.
            state[f"basis_{axis}"] = torch.linalg.eigh(covariance.double())[1].flip(1).to(rows).contiguous()
        if axes:  # in its own basis this gradient is mostly rounding errors, which Adam would enlarge
            return

    state["step"] = step = state["step"] + 1
    bases = [state.get(f"basis_{axis}") for axis in range(len(lengths))]
    rotated = _rotated(gradient, bases)
    mean = state["exp_avg"].lerp_(rotated, 1 - beta1)
    square = state["exp_avg_sq"].lerp_(rotated.square(), 1 - beta2)
    direction = _rotated(mean / (square / (1 - beta2**step)).sqrt_().add_(options["eps"]), bases, back=True)
    parameter.mul_(1 - options["lr"] * options["weight_decay"])
    parameter.sub_(direction.reshape(parameter.shape), alpha=options["lr"] / (1 - beta1**step))

    axes = [axis for axis, basis in enumerate(bases) if basis is not None]
    for axis in axes:
        rows = _unfolded(gradient, axis)
        state[f"covariance_{axis}"].addmm_(rows, rows.T, beta=beta2, alpha=1 - beta2)
    # The first bases come from very few gradients, so they are replaced sooner.
    if axes and (step % options["precondition_frequency"] == 0 or step in (1, 3, 7)):
        mean = _rotated(mean, bases, back=True)
        for axis in axes:
            bases[axis] = _refresh_basis(state, axis)
        state["exp_avg"] = _rotated(mean, bases).contiguous()


def _refresh_basis(state: dict[str, Any], axis: int) -> Tensor:
    """Take one step of the power iteration, with the largest eigenvalue first. Returns the new basis."""
    basis = state[f"basis_{axis}"]
    product = state[f"covariance_{axis}"] @ basis
    order = (basis * product).sum(0).argsort(descending=True, stable=True)
    state["exp_avg_sq"] = state["exp_avg_sq"].index_select(axis, order)
    # Contiguous, as a checkpoint gives it back: another layout would round differently.
    state[f"basis_{axis}"] = basis = torch.linalg.qr(product[:, order]).Q.contiguous()
    return basis


def _unfolded(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, 0).flatten(1)


def _rotated(x: Tensor, bases: Bases, back: bool = False) -> Tensor:
    for basis in bases:  # each turn moves the first axis to the end
        x = x.movedim(0, -1)
        if basis is not None:
            x = x @ (basis.T if back else basis)
    return x
