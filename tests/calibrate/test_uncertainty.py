import numpy as np
import pytest

from floatx.calibrate.uncertainty import Estimate


@pytest.mark.parametrize("likeness", [0, 0.4])
@pytest.mark.parametrize("estimate", [Estimate.of_mean, lambda x: Estimate.of_quantile(x, 0.99)])
def test_the_error_is_how_far_other_samples_scatter(estimate, likeness, rng):
    """With a long tail, as divergences have, and a factor that each chunk's tokens share."""
    samples = np.exp(rng.normal(size=(200, 32, 255)) + likeness * rng.normal(size=(200, 32, 1)))
    values, errors = np.transpose([estimate(sample) for sample in samples])
    assert errors.mean() == pytest.approx(values.std(), rel=0.2)


def test_chunks_that_agree_by_chance_do_not_hide_the_error():
    assert Estimate.of_mean(np.array([[0.0, 2], [2, 0]])) == pytest.approx((1, 3**-0.5))


def test_exp():
    assert Estimate(np.log(20), 0.1).exp() == pytest.approx((20, 2))
    assert Estimate(1000, 1).exp() == (np.inf, np.inf)
