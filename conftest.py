"""Settings for the tests and for the snippets in the docs."""

import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")
