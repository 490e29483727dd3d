"""embedding_bag over decoded values, in float64. test_embedding_bag.py holds it against PyTorch."""

import numpy as np


def pool(values, indices, lengths, weights=None, mode="sum", padding_idx=None, biases=None):
    """Each bag's result, and how far from it the roundings of a float32 sum can lead.

    `biases` has one for each row, where the sum may take those apart from the products.
    """
    indices = np.asarray(indices, np.int64)
    weights = np.ones(len(indices)) if weights is None else np.asarray(weights, np.float64)
    result, slack = np.zeros((2, len(lengths), values.shape[1]))
    for bag, end in enumerate(np.cumsum(lengths)):
        positions = np.arange(end - lengths[bag], end)
        positions = positions[indices[positions] != padding_idx]
        if not (n := len(positions)):
            continue
        with np.errstate(all="ignore"):
            terms = values[indices[positions]] * weights[positions, None]
            if mode == "max":
                result[bag] = terms.max(0)
            else:
                sums, divisor = terms.cumsum(0), n if mode == "mean" else 1
                result[bag] = sums[-1] / divisor
                slack[bag] = 1.01 * 2**-24 * (abs(sums).sum(0) + 2 * abs(sums[-1])) / divisor
                if biases is not None:
                    apart = abs(terms).sum(0) + abs(biases[indices[positions]]).sum()
                    slack[bag] += 7 * 2**-24 * apart / divisor
                slack[bag] += n * 2**-149
    return result, slack


def assert_pooled(actual, values, indices, lengths, note="", **options):
    expected, slack = pool(values, indices, lengths, **options)
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape), note
    with np.errstate(all="ignore"):
        close = (abs(actual - expected) <= slack) & np.isfinite(expected)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    wrong = np.argwhere(~(close | same))
    assert not len(wrong), (
        f"{len(wrong)} differ, first at {wrong[0]}: {actual[*wrong[0]]}, "
        f"expected {expected[*wrong[0]]} {note}"
    )
