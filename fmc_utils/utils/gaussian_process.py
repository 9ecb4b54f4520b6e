"""Gaussian process regression that leaves the process-wide warning filters alone."""

from typing import Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.optimize import minimize
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.utils import check_random_state


class GaussianProcess(GaussianProcessRegressor):
    """scikit-learn's regressor for float64 arrays and one target, with the same results.

    The base class warns when a hyperparameter reaches its bound, which is routine here, and swaps
    the warning filters in `fit` and `predict`, which corrupts them when threads interleave.
    """

    def fit(self, points: np.ndarray, values: np.ndarray) -> Self:
        """Condition on `points` [N, D] and `values` [N], after fitting the kernel's parameters."""
        self._y_train_mean = 0.0
        self._y_train_std = 1.0
        if self.normalize_y:
            self._y_train_mean = values.mean()
            self._y_train_std = values.std() or 1.0
        self.X_train_ = np.copy(points)
        self.y_train_ = (values - self._y_train_mean) / self._y_train_std
        self.kernel_ = clone(self.kernel)
        if self.optimizer is not None and self.kernel_.n_dims > 0:
            self.kernel_.theta = self._maximize_likelihood()
        covariance = self.kernel_(self.X_train_)
        covariance[np.diag_indices_from(covariance)] += self.alpha
        self.L_ = cholesky(covariance, lower=True, check_finite=False)
        self.alpha_ = cho_solve((self.L_, True), self.y_train_, check_finite=False)
        return self

    def predict_mean(self, points: np.ndarray) -> np.ndarray:
        """Return the posterior mean [N] at `points` [N, D]."""
        return self._get_mean(self.kernel_(points, self.X_train_))

    def predict_mean_and_std(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean [N] and standard deviation [N] at `points` [N, D]."""
        covariance = self.kernel_(points, self.X_train_)
        whitened = solve_triangular(self.L_, covariance.T, lower=True, check_finite=False)
        variance = self.kernel_.diag(points) - np.einsum("ij,ji->i", whitened.T, whitened)
        std = np.sqrt(variance.clip(min=0) * self._y_train_std**2)
        return self._get_mean(covariance), std

    def _get_mean(self, covariance: np.ndarray) -> np.ndarray:
        return self._y_train_std * (covariance @ self.alpha_) + self._y_train_mean

    def _maximize_likelihood(self) -> np.ndarray:
        def compute_loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
            likelihood, gradient = self.log_marginal_likelihood(theta, eval_gradient=True)
            return -likelihood, -gradient

        bounds = self.kernel_.bounds
        starts = [self.kernel_.theta]
        if self.n_restarts_optimizer:
            rng = check_random_state(self.random_state)
            starts += [rng.uniform(*bounds.T) for _ in range(self.n_restarts_optimizer)]
        optima = [
            minimize(compute_loss, start, method="L-BFGS-B", jac=True, bounds=bounds)
            for start in starts
        ]
        return min(optima, key=lambda optimum: optimum.fun).x
