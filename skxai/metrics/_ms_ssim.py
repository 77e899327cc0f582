"""The perceptual similarity of two images."""

from numbers import Real

import numpy as np

from .._ssim import multiscale
from .._utils.images import ImageLayout
from .._utils.rows import as_rows
from .._utils.sklearn_private import Interval, Options, validate_params
from .._utils.typing import Rows


@validate_params(
    {
        "data_range": [Interval(Real, 0, None, closed="neither")],
        "channel_axis": [Options(Real, {0, -1}), None],
    },
    prefer_skip_nested_validation=True,
)
def ms_ssim(
    a: Rows, b: Rows, *, data_range: float, channel_axis: int | None = None
) -> float:
    """Return the multi-scale structural similarity of two images, from 0 to 1.

    This is the measure of Wang, Simoncelli and Bovik (2003), averaged over channels.
    Images under 176 pixels use fewer than its five scales, and those under 11 pixels
    a smaller window. An odd last row or column is dropped when a scale is halved.

    Parameters
    ----------
    a, b : array-like or PIL image
        Two images of one shape, grey or with any number of channels.
    data_range : float
        The difference between white and black, such as 255 or 1.
    channel_axis : {0, -1}, optional
        The axis that holds the channels. By default, the end axis of size 1, 3 or 4.

    Returns
    -------
    float

    Examples
    --------
    >>> from skimage.data import camera
    >>> from skxai.metrics import ms_ssim
    >>> round(ms_ssim(camera(), camera() // 32 * 32, data_range=255), 2)
    0.92
    """
    a, b = as_rows(a), as_rows(b)
    if a.shape != b.shape or a.ndim not in {2, 3}:
        raise ValueError(
            f"a and b must be single images of one shape, but have shapes {a.shape} "
            f"and {b.shape}."
        )
    for image in a, b:
        if (
            image.dtype.kind in "iu"
            and int(image.max()) - int(image.min()) > data_range
        ):
            raise ValueError(
                f"An image runs from {image.min()} to {image.max()}, which is more "
                f"than data_range={data_range}. Put both images on one scale, and "
                "pass its range."
            )
    layout = ImageLayout.of(a[None], None, channel_axis)
    x, y = (
        np.divide(layout.to_last(layout.images(image[None])), data_range, dtype=float)
        for image in (a, b)
    )
    return float(
        multiscale(layout.size, lambda t: t.similarity_to(t.patch(x))(t.patch(y)))[0]
    )
