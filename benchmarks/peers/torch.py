"""PyTorch: a batched Newton's method for the logit model, on JAX's device buffers.

It is both the baseline and the reference solution of accelerator.py.
"""

__lazy_modules__ = ["torch"]

from functools import partial

import jax
import torch

_CHUNK_ELEMENTS = 2**28  # The size of the largest temporary tensor.


def get_device_calls(case_name):
    preparers = {
        "effects": prepare_effects,
        "study": prepare_study,
        "bootstrap": prepare_bootstrap,
        "scan": prepare_scan,
    }
    default = partial(prepare_fits, is_robust=case_name.endswith("robust"))
    return {"PyTorch": preparers.get(case_name, default)}


def _solve_newton(X, y, weights=1.0, start=0.0, is_robust=False):
    """Return the coefficients and standard errors, each of shape (member_count, column_count).

    `X` has shape (member_count, row_count, column_count), and `y` and a tensor of `weights` have
    shape (member_count, row_count, 1). A leading axis of length 1 is broadcast.
    `is_robust` selects HC1.
    """
    member_count = max(len(X), len(weights) if torch.is_tensor(weights) else 1)
    coef = X.new_zeros((member_count, X.shape[2], 1)) + start
    for _ in range(50):
        p = torch.sigmoid(X @ coef)
        covariance = torch.linalg.inv(X.mT @ (X * (weights * p * (1 - p))))
        step = covariance @ (X.mT @ (weights * (y - p)))
        coef += step
        if step.abs().max() < 1e-7:
            break
    if is_robust:
        meat = X.mT @ (X * (y - torch.sigmoid(X @ coef)) ** 2)
        covariance = covariance @ meat @ covariance * X.shape[1] / (X.shape[1] - X.shape[2])
    return coef[..., 0], covariance.diagonal(dim1=1, dim2=2).sqrt()


def _view_as_tensors(data):
    return torch.from_dlpack(data.X), torch.from_dlpack(data.y)[..., None]


def _concatenate_on_host(chunk_results):
    return tuple(torch.cat(chunks).cpu().numpy() for chunks in zip(*chunk_results, strict=True))


def prepare_fits(data, shape, is_robust):
    X, y = _view_as_tensors(data)
    chunk_size, solve = (
        max(_CHUNK_ELEMENTS // X[0].numel(), 1),
        partial(_solve_newton, is_robust=is_robust),
    )
    return lambda: _concatenate_on_host(
        map(solve, X.split(chunk_size), y.split(chunk_size), strict=True)
    )


def prepare_effects(data, shape):
    X = _view_as_tensors(data)[0][0]
    coef, vcov = (
        torch.tensor(v.to_numpy(), device=X.device) for v in (data.fit.coef, data.fit.vcov)
    )

    def compute_effects():
        p = torch.sigmoid(X @ coef)
        density = p * (1 - p)
        gradients = torch.outer(coef, density * (1 - 2 * p) @ X / len(X)) + torch.diag(
            density.mean().expand(len(coef))
        )
        errors = (gradients @ vcov * gradients).sum(dim=1).sqrt()
        return _concatenate_on_host([((coef * density.mean())[1:], errors[1:])])

    return compute_effects


def prepare_study(data, shape):
    coef = torch.tensor(data.fit, device="cpu" if jax.default_backend() == "cpu" else "cuda")

    def fit_replicates(replicate_count):
        X = torch.randn((replicate_count, *shape[1:]), dtype=coef.dtype, device=coef.device)
        X[..., 0] = 1
        return _solve_newton(X, torch.bernoulli(torch.sigmoid(X @ coef[:, None])))

    return partial(_map_chunks, fit_replicates, shape[0], shape[1] * shape[2])


def prepare_scan(data, shape):
    X, y = _view_as_tensors(data)

    def fit_candidates(columns):
        columns = columns.T[..., None].to(X.device).to(X.dtype)
        coef, se = _solve_newton(torch.cat([X.expand(len(columns), -1, -1), columns], dim=2), y)
        return coef[:, -1], se[:, -1]

    chunks = torch.from_numpy(data.candidates).split(_CHUNK_ELEMENTS // X.numel(), dim=1)
    return lambda: _concatenate_on_host(map(fit_candidates, chunks))


def _map_chunks(fit_members, member_count, member_elements):
    chunks = torch.arange(member_count).split(_CHUNK_ELEMENTS // member_elements)
    return _concatenate_on_host(map(fit_members, map(len, chunks)))


def prepare_bootstrap(data, shape):
    X, y = _view_as_tensors(data)
    row_count, start = X.shape[1], torch.tensor(data.fit.coef.to_numpy(), device=X.device)[:, None]

    def fit_replicates(replicate_count):
        row_indices = torch.randint(row_count, (replicate_count, row_count), device=X.device)
        weights = X.new_zeros(row_indices.shape)
        weights.scatter_add_(1, row_indices, torch.ones_like(weights))
        return _solve_newton(X, y, weights[..., None], start)

    return partial(_map_chunks, fit_replicates, shape[0], X.numel())


def solve_weighted(data, weights):
    """Return (coef, se) on the host for `data` with frequency `weights`, shape (row_count,)."""
    X, y = _view_as_tensors(data)
    weights = torch.tensor(weights, device=X.device)[None, :, None]
    return _concatenate_on_host([_solve_newton(X, y, weights)])


def release_device_memory():
    torch.cuda.empty_cache()
