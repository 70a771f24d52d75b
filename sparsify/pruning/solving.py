"""Finds the sparse filters whose outputs come nearest to a layer's targets, by ADMM."""

import copy

import torch
from torch import Tensor

from sparsify.pruning.moments import Moments
from sparsify.pruning.patterns import Sparsity

_PENALTY = 0.5  # ADMM's, against a Gram matrix with ones on its diagonal
_STEPS = 20
_RAMP = 0.75  # the share of the steps over which the zeros come in
_POLISHING_STEPS = 6
_LEAST_DAMPING = 0.01
_DAMPING = 0.3  # times the terms for each sampled row
_QUIET = 0.05  # no input counts as having less than this of the usual variance
_MOST_RESCALING = 2.0


class Problem:
    """Least squares with a pull towards the dense weights, which decides what the data does not.

    `dense` is (filters, channels, taps), and `gains` say how much each filter's error counts. If
    `is_centred`, a bias will take up the mean.
    """

    def __init__(self, moments: Moments, dense: Tensor, gains: Tensor, is_centred: bool) -> None:
        gram, cross, self._energy = moments.products(is_centred)
        self._shape, self._means = dense.shape, moments.means()
        self._gains = gains.float().reshape(moments.groups, -1, 1)
        variances = gram.diagonal(dim1=1, dim2=2)[:, None].clamp_min(0)
        usual = variances.where(variances > 0, torch.nan).nanmedian().nan_to_num(1.0)
        self._scale = (variances + _QUIET * usual).sqrt()
        self._dense = dense.float().reshape(cross.shape) * self._scale
        self._damping = _LEAST_DAMPING + _DAMPING * gram.shape[1] / moments.count
        self._gram = gram.div_(self._scale).div_(self._scale.mT)
        self._cross = cross / self._scale
        self.is_finite = bool(self._gram.sum().isfinite() and self._cross.sum().isfinite())
        self._inverse: Tensor | None = None

    def solve(self, sparsity: Sparsity, effort: float = 1.0) -> tuple[Tensor, Tensor]:
        """The filters and their mask. What was zero stays zero."""
        inverse, alive = self._inverted(), self._dense != 0
        pull = self._cross + self._damping * self._dense
        sparse, dual = self._dense, torch.zeros_like(self._dense)
        steps = round(_STEPS * effort)
        ramp = round(_RAMP * steps)
        for step in range(1, steps + 1):
            free = (pull + _PENALTY * (sparse - dual)) @ inverse + dual
            if step <= ramp:
                kept = self._kept(free * alive, sparsity, 1 - (1 - step / ramp) ** 3)
                support = kept.reshape(alive.shape) & alive
            sparse = free * support
            dual = free - sparse
        sparse = self._polished(sparse, support, pull, round(_POLISHING_STEPS * effort))
        return (self._rescaled(sparse) / self._scale).reshape(self._shape), kept

    def first(self, count: int) -> "Problem":
        """The same problem for only so many filters."""
        self._inverted()
        part = copy.copy(self)
        if len(self._dense) == 1:
            rows = self._dense, self._cross, self._gains, self._energy
            part._dense, part._cross, part._gains, part._energy = (t[:, :count] for t in rows)
            part._shape = torch.Size((part._dense.shape[1], *self._shape[1:]))
        return part

    def shift(self, filters: Tensor) -> Tensor:
        """What each filter's bias must gain, for its mean to be the target's."""
        x, y = self._means
        return (y.mT - filters.float().reshape(self._dense.shape) @ x.mT).flatten()

    def error(self, filters: Tensor) -> float:
        """The mean square by which the outputs differ from those of the dense filters."""
        change = filters.reshape(self._dense.shape) * self._scale - self._dense
        squares = (change @ self._gram + self._damping * change) * change
        return float((squares * self._gains.square()).sum().clamp_min(0))

    def scores(self) -> Tensor:
        """What each dense weight adds to the output."""
        return (self._dense * self._gains).square().reshape(self._shape)

    def _kept(self, weights: Tensor, sparsity: Sparsity, progress: float) -> Tensor:
        if sparsity.pattern == "channel":  # a filter is worth what its output varies
            is_alive = (self._dense != 0).any(2, keepdim=True)
            weights, progress = (self._energy.sqrt() * is_alive).expand_as(weights), 1.0
        return sparsity.kept((weights * self._gains).square().reshape(self._shape), progress)

    def _inverted(self) -> Tensor:
        while self._inverse is None:
            matrix = self._gram.clone()
            matrix.diagonal(dim1=1, dim2=2).add_(self._damping + _PENALTY)
            factor, failures = torch.linalg.cholesky_ex(matrix)
            if failures.any():  # rounding, as under TF32
                self._damping *= 4
            else:
                self._inverse = torch.cholesky_inverse(factor)
        return self._inverse

    def _polished(self, weights: Tensor, support: Tensor, pull: Tensor, steps: int) -> Tensor:
        """Conjugate gradients for each filter, within the mask."""

        def times_gram(rows: Tensor) -> Tensor:
            return (rows @ self._gram + self._damping * rows) * support

        direction = residual = pull * support - times_gram(weights)
        size = _dot(residual, residual)
        for _ in range(steps):
            image = times_gram(direction)
            length = _ratio(size, _dot(direction, image), 0)
            weights, residual = weights + length * direction, residual - length * image
            size, before = _dot(residual, residual), size
            direction = residual + _ratio(size, before, 0) * direction
        return weights

    def _rescaled(self, weights: Tensor) -> Tensor:
        """Least squares shrinks each output, which would add up from layer to layer."""
        factors = _ratio(self._energy, _dot(weights @ self._gram, weights), 1).sqrt()
        return weights * factors.clamp(1 / _MOST_RESCALING, _MOST_RESCALING)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(2, keepdim=True)


def _ratio(a: Tensor, b: Tensor, otherwise: float) -> Tensor:
    return (a / b).where(b > 1e-30, otherwise)
