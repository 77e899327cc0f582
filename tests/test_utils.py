import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from skxai._utils.topk import TopK


@given(st.integers(1, 100), st.integers(1, 300), st.integers(0, 100))
def test_streamed_top_k_equals_a_stable_sort(k, tile, seed):
    scores = np.random.default_rng(seed).integers(20, size=(4, 300)).astype(float)
    top = TopK(4, k)
    for start in range(0, 300, tile):
        top.update(scores[:, start : start + tile])
    assert_array_equal(top.indices, np.argsort(-scores, kind="stable")[:, :k])
    assert_array_equal(top.scores, -np.sort(-scores)[:, :k])
