"""Factorisations. They have many right answers, so their factors are multiplied out again.

The residuals are copied into repro scripts, which is why they stand alone and have no annotations.
"""
# mypy: allow-untyped-defs

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.numerics import OWN_ERROR_LIMIT, A, Rounding, thresholds
from harness.ops.recorded import FP64, Key, Values
from harness.ops.references import errors
from harness.ops.references.base import Exemption, Identity, Reference, Sample, Tile, each

_ILL_CONDITIONED = 0.01
"""If `_rounding_effect` is above this, a solution is judged as a whole, and not element by element."""
_JACOBI_ROUNDINGS = 2
"""For each column. An H100 was up to 6.3 roundoffs off for each, in matrices of 65 to 257 columns."""


def svd_residual(A, r0, r1, r2):
    k = r1.shape[-1]
    return (r0[..., :k] * r1[..., None, :]) @ r2[..., :k, :] - A


def eigh_residual(A, UPLO, r0, r1):
    lower = np.tril(A if UPLO.upper() == "L" else A.conj().swapaxes(-1, -2), -1)
    full = lower + lower.conj().swapaxes(-1, -2) + A.real * np.eye(A.shape[-1])
    return full @ r1 - r1 * r0[..., None, :]


def eig_residual(self, r0, r1):
    return self @ r1 - r1 * r0[..., None, :]


def eig_sum_residual(self, r0):
    return (r0.sum(-1) - np.trace(self, axis1=-2, axis2=-1))[..., None, None] / self.shape[-1] ** 0.5


def eigenvalue_residual(self, r0):
    """Each value's distance from the nearest exact one, over how far rounding the matrix can move that."""
    exact, vectors = np.linalg.eig(np.nan_to_num(self, posinf=0, neginf=0))
    singular, right = np.linalg.svd(vectors)[1:]
    conditions = np.linalg.norm(right / np.maximum(singular, 1e-100)[..., None], axis=-2)
    return (np.abs(r0[..., None] - exact[..., None, :]) / conditions[..., None, :]).min(-1, keepdims=True)


def inverse_residual(A, r0):
    """Relative, and from either side. Where a singular matrix gave NaN or infinity, it is zero."""
    sizes = np.linalg.norm(A, axis=(-2, -1)) * np.linalg.norm(r0, axis=(-2, -1))
    left, right = (np.abs(x - np.eye(A.shape[-1])).max((-2, -1)) for x in (r0 @ A, A @ r0))
    return np.where(np.isfinite(sizes), np.minimum(left, right) / (sizes + 1), 0)


def solve_residual(A, B, left, r0):
    """Relative. Where a singular matrix gave NaN or infinity, it is zero."""
    if r0.ndim < A.ndim or B.ndim == 1:
        B, r0 = B[..., None], r0[..., None]
    sizes = np.linalg.norm(A, axis=(-2, -1)) * np.linalg.norm(r0, axis=(-2, -1)) + np.abs(B).max((-2, -1))
    residual = np.abs((A @ r0 if left else r0 @ A) - B).max((-2, -1))
    return np.where(np.isfinite(sizes) & (sizes > 0), residual / sizes, 0)


def saved_lu_residual(A, lu, pivots):
    """A backend may factor the matrix or its transpose."""
    n, product = A.shape[-1], (np.tril(lu, -1) + np.eye(A.shape[-1])) @ np.triu(lu)
    for matrix, swaps in zip(product.reshape(-1, n, n), pivots.reshape(-1, n).astype(int) - 1, strict=True):
        for row in reversed(range(n)):
            matrix[[row, swaps[row] % n]] = matrix[[swaps[row] % n, row]]
    forms = (A, A.swapaxes(-1, -2), A.conj().swapaxes(-1, -2))
    return np.min([np.abs(product - form).max((-2, -1), keepdims=True) for form in forms], axis=0)


def length_residual(r1):
    return np.linalg.norm(r1, axis=-2) - 1


def qr_residual(A, r1):
    k = min(A.shape[-2:])  # With all columns, a wide matrix would give a huge square.
    return r1[..., :k].conj().swapaxes(-1, -2) @ np.triu(r1) - A[..., :k].conj().swapaxes(-1, -2) @ A


def product_residual(A, r0, r1):
    return r0 @ np.triu(r1) - A


def lu_residual(A, r0, r1, r2):
    product = (np.tril(r1, -1) + np.eye(*r1.shape[-2:])) @ np.triu(r2)
    return (r0 @ product if r0.size else product) - A


def lu_factor_residual(A, r0, r1):
    k, rows = r1.shape[-1], A.reshape(-1, *A.shape[-2:]).copy()
    for matrix, pivots in zip(rows, r1.reshape(-1, k).astype(int) - 1, strict=True):
        for row, other in enumerate(pivots):
            matrix[[row, other]] = matrix[[other, row]]
    lower = np.tril(r0[..., :k], -1) + np.eye(A.shape[-2], k)
    return lower @ np.triu(r0[..., :k, :]) - rows.reshape(A.shape)


def reflector_residual(self, r0, r1):
    product = np.triu(r0)
    for k in reversed(range(r1.shape[-1])):
        v = (np.tril(r0, -1) + np.eye(*r0.shape[-2:]))[..., k : k + 1]
        product = product - r1[..., k, None, None] * v @ (v.conj().swapaxes(-1, -2) @ product)
    return product - self


def columns_residual_0(r0):
    return r0.conj().swapaxes(-1, -2) @ r0 - np.eye(r0.shape[-1])


def columns_residual_1(r1):
    return r1.conj().swapaxes(-1, -2) @ r1 - np.eye(r1.shape[-1])


def rows_residual_2(r2):
    return r2 @ r2.conj().swapaxes(-1, -2) - np.eye(r2.shape[-2])


def _stable_error(r: Rounding, matrix: Values) -> Any:
    """The error of a stable algorithm, relative to the matrix's norm: a few roundings of the input."""
    return r.u * thresholds.FUNCTION_ULPS * np.sqrt(max(matrix.shape[-2:]))


def _factoring_error(r: Rounding, tile: Tile, matrix: Values) -> Any:
    """As `_stable_error`. But CUDA finds singular values and eigenvalues with Jacobi's method, which rotates
    each column against every other, in several sweeps. The errors of those rotations have one sign."""
    if tile.whole.kernels == "cuda" and tile.whole.op in ("_linalg_svd", "_linalg_eigh"):
        return _stable_error(r, matrix) + r.u * _JACOBI_ROUNDINGS * max(matrix.shape[-2:])
    return _stable_error(r, matrix)


def _identity(residual: Callable[..., Any], failure: str, power: int = 1, **more: Any) -> Identity:
    def tolerance(r: Rounding, tile: Tile) -> Any:
        matrix = next(iter(tile.args.values()))
        relative = _factoring_error(r, tile, matrix)
        return relative * np.linalg.norm(matrix, axis=(-2, -1), keepdims=True) ** power if power else relative

    return Identity(residual, failure, tolerance, **more)


def _by_matrix(mask: Any, tile: Tile, key: Key) -> Values:
    """Extends a mask of the batch to the shape of a result."""
    rank = tile.y(key).ndim
    is_broadcast = rank > mask.ndim + 2
    return mask.reshape(mask.shape + (1,) * (2 if is_broadcast else max(0, rank - mask.ndim)))


def _matrix_reach(tile: Tile, key: Key) -> Values:
    """Marks each whole matrix that NaN reaches. Blocked kernels multiply elements by a triangle's zeros."""
    reached = np.isnan(tile.y(key))
    matrices = [x for x in tile.args.values() if isinstance(x, np.ndarray) and x.ndim > 1]
    batch = matrices[0].shape[:-2]
    if reached.shape[: len(batch)] != batch:
        return reached
    has_nan = reached.reshape(*batch, -1).any(-1) | np.isnan(matrices[0]).any((-2, -1))
    return _by_matrix(has_nan, tile, key)


def _matrix_op(call: str, **traits: Any) -> Reference:
    """A reference for an op whose error is relative to a whole matrix, and not to each element."""
    usual = Reference(None, errors.of_a_layer, errors.layer_lower_bound, reach=_matrix_reach, spreads=True)
    return replace(usual, sample=Sample(call.format("(randn(2, 5, 5) + 4 * torch.eye(5))")), **traits)


def _only_identities(call: str, *identities: Identity) -> Reference:
    return _matrix_op(
        call, formula=lambda: {}, ignored=dict.fromkeys(range(3), _NOT_UNIQUE), identities=identities
    )


def _singular_values(r: Rounding, tile: Tile) -> tuple[Values, Values]:
    """Returns each matrix's singular values, and the size below which its dtype cannot tell one from zero."""
    matrix = next(iter(tile.args.values()))
    values = np.linalg.svd(np.nan_to_num(matrix, posinf=0, neginf=0), compute_uv=False)
    return values, r.dtype.roundoff * r.shrink * max(matrix.shape[-2:]) * values[..., :1]


def _rounding_effect(r: Rounding, tile: Tile) -> Values:
    """Estimates the relative error that rounding gives each matrix's inverse. 1 or more means singular.

    Rows and columns are normalised first, since their scales do not harm elimination.
    """
    matrix = np.nan_to_num(next(iter(tile.args.values())), posinf=0, neginf=0)
    if not matrix.size:
        return np.zeros(matrix.shape[:-2])
    for axis in (-2, -1):
        matrix = matrix / np.fmax(np.abs(matrix).max(axis, keepdims=True), 1e-300)
    values = np.linalg.svd(matrix, compute_uv=False)
    roundoff = 2.0**-53 if r.dtype == FP64 else r.dtype.roundoff
    effect = 2 * roundoff * np.sqrt(max(matrix.shape[-2:])) * values[..., 0] / values[..., -1]
    return np.nan_to_num(effect, nan=np.inf)


def _within_conditioning(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks errors that ill-conditioning explains. A singular matrix may give any value, even infinity."""
    y, effect = tile.y(key), _rounding_effect(r, tile)
    largest = np.abs(y).max(
        tuple(range(y.ndim))[-2 if y.ndim > effect.ndim + 1 else effect.ndim :], keepdims=True
    )
    effect = _by_matrix(effect, tile, key)
    return (effect >= 1) | (effect > _ILL_CONDITIONED) & (np.abs(got - y) <= effect * largest)


def _has_no_clear_rank(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks matrices of unclear rank. Every driver but `gels` drops relatively tiny singular values."""
    if tile.args.get("driver") == "gels":
        return _is_singular(r, tile, key, got)
    values, negligible = _singular_values(r, tile)
    return _by_matrix((values <= negligible).any(-1), tile, key)


def _has_no_factor(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks the factor of a matrix that is not positive definite. Only its error code is checked."""
    return _by_matrix((tile.y(1) != 0) & (key == 0), tile, key)


def _overflows(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks NaN and infinity in a matrix whose exact result does not fit. A blocked kernel spreads those."""
    return ~np.isfinite(got) & (np.abs(tile.y(key)) > r.out.largest).any((-2, -1), keepdims=True)


def _is_singular(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks nearly singular matrices. Rounding decides if they are positive definite, or have full rank."""
    return _by_matrix(_rounding_effect(r, tile) >= 1, tile, key)


def _is_nearly_zero(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks the plausible results of `slogdet` for a singular matrix: any sign, and a small determinant."""
    values, negligible = _singular_values(r, tile)
    largest = np.log(values + OWN_ERROR_LIMIT * negligible).sum(-1)
    is_possible = got <= largest if key == 1 else np.isin(np.abs(got).round(3), (0, 1))
    return (_rounding_effect(r, tile) >= 1) & is_possible


def _saved_factors(first: int) -> dict[str, Any]:
    """The `Reference` fields that check the LU factors saved for backward, from the result `first` on."""
    names = {"lu": f"r{first}", "pivots": f"r{first + 1}"}
    return {
        "ignored": dict.fromkeys((first, first + 1), _NOT_UNIQUE),
        "identities": [_identity(saved_lu_residual, _BAD_FACTORS, renamed=names)],
    }


def _spectrum_error(r: Rounding, tile: Tile, key: Key) -> Any:
    """The error of singular values or eigenvalues. Each is accurate only relative to the largest."""
    y = np.abs(tile.y(key))
    return _factoring_error(r, tile, tile.args["A"]) * y.max(-1, keepdims=True)


def _exponential_error(r: Rounding, tile: Tile, key: Key) -> Any:
    """The error of `matrix_exp`, which scales to a norm near 1. Each later squaring doubles the error."""
    norm = np.abs(tile.args["self"]).sum(-2, keepdims=True).max(-1, keepdims=True)
    return errors.of_a_layer(r, tile, key) + A * norm * np.abs(tile.y(key)).max((-2, -1), keepdims=True)


def _pseudo_inverse_error(r: Rounding, tile: Tile, key: Key) -> Any:
    """The error of `pinv`. It divides by singular values, which are accurate only relative to the largest."""
    matrix, y = tile.args["self"], tile.y(key)
    matrix, y = (np.nan_to_num(x, posinf=0, neginf=0) for x in (matrix, y))
    condition = np.prod([np.linalg.norm(x, 2, (-2, -1), keepdims=True) for x in (matrix, y)], axis=0)
    rms = np.sqrt(np.mean(np.abs(y) ** 2, (-2, -1), keepdims=True))
    return errors.measured(r, tile, key) + _stable_error(r, matrix) * condition * rms


def _least_squares_error(r: Rounding, tile: Tile, key: Key) -> Any:
    """The error of `lstsq`: that of moving the matrix by a few roundings of its norm, not of each element."""
    error, y = errors.of_a_layer(r, tile, key), tile.y(key)
    values, negligible = _singular_values(r, tile)
    if key == 3 and y.size:  # The singular values.
        return error + _stable_error(r, tile.args["self"]) * y.max(-1, keepdims=True)
    if key not in (0, 1) or not values.size or not y.size:
        return error
    condition = values[..., 0] / np.where(values > negligible, values, np.inf).min(-1)
    size = np.abs(y) if key else np.abs(y).max(values.ndim - 1 - (y.ndim < values.ndim), keepdims=True)
    return error + r.u * _by_matrix(np.nan_to_num(condition), tile, key) * size


_BAD_FACTORS, _BAD_VECTORS = "Its factors do not multiply to the input", "Its vectors are not orthonormal"
_BAD_EIGEN = "Its eigenvalues and vectors do not fit the input"

_NOT_UNIQUE = "Many answers are right, so an identity checks it."
_CONDITIONING = Exemption(_within_conditioning, "right")
"""An exemption for ill-conditioned matrices. An identity still checks that the result solves the system."""

REFERENCES = {
    "_linalg_svd": _matrix_op(
        "torch.linalg.svd({})[1]",
        error=_spectrum_error,
        lower_bound=None,
        ignored=dict.fromkeys((0, 2), _NOT_UNIQUE),
        identities=[
            _identity(svd_residual, _BAD_FACTORS),
            _identity(columns_residual_0, _BAD_VECTORS, 0),
            _identity(rows_residual_2, _BAD_VECTORS, 0),
        ],
    ),
    "_linalg_eigh": _matrix_op(
        "torch.linalg.eigh({})[0]",
        error=_spectrum_error,
        lower_bound=None,
        ignored={1: _NOT_UNIQUE},
        identities=[_identity(eigh_residual, _BAD_EIGEN), _identity(columns_residual_1, _BAD_VECTORS, 0)],
    ),
    **each(
        "linalg_eig linalg_eigvals _linalg_eigvals",
        _only_identities(
            "torch.linalg.eig({}.detach())",
            _identity(eig_residual, _BAD_EIGEN),
            _identity(eigenvalue_residual, "It gave a value that is no eigenvalue of the input"),
            _identity(eig_sum_residual, "Its eigenvalues do not add up to the trace"),
            _identity(length_residual, "Its vectors do not have length 1", 0),
        ),
    ),
    "linalg_qr": _only_identities(
        "torch.linalg.qr({})",
        _identity(product_residual, _BAD_FACTORS),
        _identity(columns_residual_0, _BAD_VECTORS, 0),
        _identity(qr_residual, _BAD_FACTORS, 2),
    ),
    "linalg_lu": _only_identities(
        "torch.linalg.lu({})[2]", _identity(lu_residual, _BAD_FACTORS, may_be_empty=["r0"])
    ),
    "linalg_lu_factor_ex": _only_identities(
        "torch.linalg.lu_factor({})", _identity(lu_factor_residual, _BAD_FACTORS)
    ),
    "geqrf": _only_identities("torch.geqrf({}.detach())", _identity(reflector_residual, _BAD_FACTORS)),
    "linalg_matrix_exp": _matrix_op("torch.matrix_exp({})", error=_exponential_error, products=True),
    "linalg_pinv": _matrix_op(
        "torch.linalg.pinv({})", error=_pseudo_inverse_error, lower_bound=errors.measured_lower_bound
    ),
    "linalg_inv_ex": _matrix_op(
        "torch.linalg.inv({})",
        exemptions=[_CONDITIONING],
        identities=[_identity(inverse_residual, "Its product with the input is not the identity", 0)],
    ),
    "_linalg_solve_ex": _matrix_op(
        "torch.linalg.solve({}, randn(2, 5, 3))",
        exemptions=[_CONDITIONING],
        ignored=_saved_factors(1)["ignored"],
        identities=[
            *_saved_factors(1)["identities"],
            _identity(solve_residual, "It does not solve the system", 0),
        ],
    ),
    "_linalg_det": _matrix_op("torch.linalg.det({})", error=None, lower_bound=None, **_saved_factors(1)),
    "_linalg_slogdet": _matrix_op(
        "torch.linalg.slogdet({})[1]",
        error=None,
        lower_bound=None,
        exemptions=[Exemption(_is_nearly_zero, "right")],
        **_saved_factors(2),
    ),
    "linalg_lstsq": _matrix_op(
        "torch.linalg.lstsq({}, randn(2, 5, 3))[0]",
        error=_least_squares_error,
        exemptions=[Exemption(_has_no_clear_rank, "unspecified")],
    ),
    "linalg_cholesky_ex": _matrix_op(
        "torch.linalg.cholesky({})",
        exemptions=[Exemption(_has_no_factor, "right"), Exemption(_is_singular, "unspecified")],
    ),
    **each(
        """cholesky cholesky_solve _cholesky_solve_helper cholesky_inverse linalg_lu_solve
        linalg_solve_triangular triangular_solve linalg_ldl_factor_ex linalg_ldl_solve ormqr""",
        _matrix_op("torch.linalg.solve_triangular({}, randn(2, 5, 3), upper=True)"),
    ),
    "linalg_householder_product": _matrix_op(
        "torch.linalg.householder_product({}, rand(2, 5))",
        exemptions=[
            Exemption(_overflows, "beyond_range", "Other values of that matrix are too large for the dtype.")
        ],
    ),
}
