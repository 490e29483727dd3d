"""Means and quantiles, with standard errors, of values that have a row for each chunk of text."""

import math
from typing import NamedTuple

import numpy as np

from floatx._base.arrays import Array


class Estimate(NamedTuple):
    value: float
    error: float
    """The standard error."""

    @classmethod
    def of_mean(cls, values: Array) -> "Estimate":
        """A chunk's tokens are alike, so the error comes from how the chunks differ. A few chunks
        may agree by chance, so it is never less than that of independent tokens."""
        errors = (x.std(ddof=1) / math.sqrt(x.size) for x in (values.mean(axis=1), values))
        return cls(float(values.mean()), float(max(errors)))

    @classmethod
    def of_quantile(cls, values: Array, share: float) -> "Estimate":
        """Woodruff's method: the share of values below the quantile is a mean, and two of its
        errors to either side span four of the quantile's."""
        value = np.quantile(values, share)
        margin = 2 * cls.of_mean(values <= value).error
        low, high = np.quantile(values, np.clip([share - margin, share + margin], 0, 1))
        return cls(float(value), float(high - low) / 4)

    def exp(self) -> "Estimate":
        with np.errstate(over="ignore"):
            value = float(np.exp(self.value))
        return Estimate(value, value * self.error)
