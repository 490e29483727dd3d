import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from floatx.checkpoint.convert.budget import cheapest


def total(items, picks):
    return sum(item[pick] for item, pick in zip(items, picks, strict=True))


@given(st.integers(0, 10**6), st.integers(0, 5), st.integers(0, 400), st.integers(0, 60))
def test_the_choice_is_the_best_of_all(seed, n_items, most, slack):
    rng = np.random.default_rng(seed)
    sizes = [np.r_[0, rng.integers(0, 50, rng.integers(4)) * 2] for _ in range(n_items)]
    costs = [rng.random(len(item)) for item in sizes]
    every = itertools.product(*(range(len(item)) for item in sizes))
    fitting = [picks for picks in every if total(sizes, picks) <= most]
    near = [picks for picks in fitting if total(sizes, picks) >= most - slack]
    best = min(near or fitting, key=lambda picks: total(costs, picks))
    assert cheapest(sizes, costs, most, slack) == list(best)


def test_rounding_wastes_little_of_a_large_budget(rng):
    sizes = [np.arange(5) * int(rng.integers(10**6, 10**8)) for _ in range(60)]
    costs = [rng.lognormal() / 4.0 ** np.arange(5) for _ in sizes]
    most = sum(item[2] for item in sizes)
    assert 0.995 * most < total(sizes, cheapest(sizes, costs, most, 0.01 * most)) <= most
