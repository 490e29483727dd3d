"""Attention by its definition, in float64. tests/ops/attention holds it to PyTorch's."""

import numpy as np


def attention(query, keys, values, mask=None, causal=False, scale=None, softcap=None, window=None):
    """The result, and the log-sum-exp."""
    query, keys, values = (np.asarray(x).astype(np.float64) for x in (query, keys, values))
    keys, values = (x.repeat(query.shape[-3] // x.shape[-3], axis=-3) for x in (keys, values))
    scores = query @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    n, n_tokens = scores.shape[-2:]
    last = np.arange(n_tokens - n, n_tokens)[:, None] if causal else n_tokens - 1
    age = last - np.arange(n_tokens)
    scores = np.where((age >= 0) & (age < (window or n_tokens)), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    return np.exp(scores - np.where(lse == -np.inf, 0, lse)[..., None]) @ values, lse


def assert_attends(actual, query, keys, values, **options):
    """`actual` is a result and its log-sum-exp."""
    expected, lse = attention(query, keys, values, **options)
    size = abs(np.asarray(values).astype(np.float64)).max(initial=0)
    np.testing.assert_allclose(actual[0], expected, rtol=0, atol=1e-5 * size)
    np.testing.assert_allclose(actual[1], lse, rtol=1e-5, atol=1e-5)
