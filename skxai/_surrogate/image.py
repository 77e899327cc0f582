"""LIME for images, with perceptual distortions and weights."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted

from .._results import ImageExplanation
from .._utils.blocks import check_fits
from .._utils.image_rows import (
    HeldImage,
    first_batch,
    held_images,
    image_rows,
    images_like,
    pictures_or_arrays,
    read_images,
    sample_of_images,
)
from .._utils.images import renumber, resample
from .._utils.parallel import map_blocks
from .._utils.rows import is_pictures, spaced, take
from .._utils.sklearn_private import Interval, Options, StrOptions
from .._utils.typing import Array, Estimator, Rows
from ..metrics._deletion import image_gaps, predicted
from .averaging import average, joined
from .base import CLASS_NAMES, SurrogateExplainer, finite_log_odds
from .blends import Blends, draw_blends
from .distortions import DISTORTIONS
from .masks import share_budget
from .ranges import UnitScale, check_scale, telling_images
from .regression import LinearFit, effective_size, fit_masks
from .segmentation import COUNTS, FADE_COUNTS, SEGMENTERS, segmentations, usual_samples
from .weighting import weigh

_N_NEIGHBOURS = 6
_PIXELS_WORTH_THREADS = 64**2


class LimeImageExplainer(ClassNamePrefixFeaturesOutMixin, SurrogateExplainer):
    """Find the regions of an image that a prediction rests on.

    Regions are switched off in many combinations, and a weighted linear model of the
    outputs gives each one's effect (Ribeiro, Singh and Guestrin 2016). Following
    Kleinlein et al. (2022), a region is switched off by a natural distortion, and a
    sample counts for more the more it looks like the image.

    The model always gets images with the shape, dtype and value range of yours. They
    may differ in size. It gets PIL images if it took those in `fit`.

    Parameters
    ----------
    estimator : estimator, Pipeline, skorch net or callable
        The model. A callable maps a batch to shape (n,), a regression, or to
        (n, classes).
    distortion : str or callable, default="fade"
        What a switched-off region becomes: ``"fade"``, ``"blur"``, ``"noise"``,
        ``"contrast"``, or classic LIME's flat ``"mean"``. A fade blurs, and shifts the
        colour towards the image's mean, so it changes flat regions too.
        A callable maps ``(image, intensity)`` to a wholly distorted image.
    intensity : float, default=1
        The distortion's strength. At 1, the blur's deviation is 15% of the image's
        side, the noise's is a quarter of its range, and a fifth of the contrast is
        left, or half in a fade. ``"mean"`` ignores it.
    weighting : {"ms_ssim", "cosine"} or callable, default="ms_ssim"
        A sample's distance D from the image: 1 - MS-SSIM, or classic LIME's cosine
        distance between masks. A callable maps ``(image, samples)`` to distances.
    kernel_width : float or "auto", default="auto"
        A sample's weight is exp(-D² / kernel_width²). ``"auto"`` follows each image's
        median D. The ``lime`` package's width of 0.25 is 0.354 here.
    segmenter : str, callable, array or list of them, default="grid"
        ``"grid"``; ``"slic"``, ``"quickshift"`` or ``"felzenszwalb"``, whose regions
        follow outlines; a function from an image to a label map; or one label map of
        shape (height, width) for every image. The explanations for a list are averaged.
    n_segmentations : int or "auto", default="auto"
        How many segmentations, from coarse to fine, to average for a named segmenter.
        ``"auto"`` is as many grids or SLICs as `n_samples` allows, and otherwise one.
    n_samples : int or "auto", default="auto"
        The most model calls for each image, shared among its segmentations.
        ``"auto"`` is 320, or 128 under 64 x 64 pixels, or about twice the number of
        regions if that is more.
    output : {"probability", "log_odds"}, default="probability"
        What to explain of a classifier. Log-odds suit a very confident one.
    image_shape : tuple of int, optional
        The shape of one image, where images are held as flat rows.
    channel_axis : {0, -1}, optional
        The axis of one image that holds its channels. By default, the end axis of
        size 1, 3 or 4. Images with two axes are grey.
    class_names : sequence or dict, optional
        Names for a callable's columns, or for a model's classes 0, 1 and so on.
    output_index : int, optional
        Which output or label to explain, of a model with several. With it, the
        columns of a callable are outputs, and not classes.
    memory : str or joblib.Memory, optional
        Where to cache the model's outputs, so that a search over `weighting` and
        `kernel_width` makes each sample once.
    batch_size : int, optional
        Samples for each model call. By default, as many as make 4 MB, or 64 MB for a
        net on a GPU.
    n_jobs : int, optional
        Workers, over images, or over batches if there is only one image.
    random_state : int, RandomState or None, default=0
        Seeds the masks and the noise.
    verbose : int, default=0
        Whether to show progress.

    Attributes
    ----------
    estimator_ : estimator or callable
        The model that is explained.
    X_train_ : array-like
        Up to four images given to `fit`, which show the model's input form and scale.
    n_features_in_ : int
        The length of the second axis of `X`.

    Examples
    --------
    >>> from skimage.data import astronaut
    >>> from skxai import LimeImageExplainer
    >>> images = astronaut()[None, ::4, ::4]
    >>> def face_brightness(batch):
    ...     return batch[:, 22:38, 48:64].mean(axis=(1, 2, 3))
    >>> why = LimeImageExplainer(face_brightness).fit(images).explain(images)
    >>> why.attribution.shape
    (1, 128, 128)
    >>> bool(why.attribution[0, 30, 56] > 100 * abs(why.attribution[0, 100, 100]))
    True
    """

    _parameter_constraints = SurrogateExplainer._parameter_constraints | {
        "distortion": [StrOptions(DISTORTIONS), callable],
        "intensity": [Interval(Real, 0, None, closed="neither")],
        "weighting": [StrOptions({"ms_ssim", "cosine"}), callable],
        "segmenter": [StrOptions(SEGMENTERS), callable, "array-like"],
        "n_segmentations": [
            Interval(Integral, 1, None, closed="left"),
            StrOptions({"auto"}),
        ],
        "image_shape": [tuple, list, None],
        "channel_axis": [Options(Integral, {0, -1}), None],
        "class_names": CLASS_NAMES,
    }
    _added_in_format = {2: {"class_names": None}}

    def __init__(
        self,
        estimator: Estimator,
        *,
        distortion: str | Callable[[Array, float], Array] = "fade",
        intensity: float = 1.0,
        weighting: str | Callable[[Array, Array], Array] = "ms_ssim",
        kernel_width: float | str = "auto",
        segmenter: Any = "grid",
        n_segmentations: int | str = "auto",
        n_samples: int | str = "auto",
        output: str = "probability",
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        class_names: Sequence[Any] | Mapping[int, Any] | None = None,
        output_index: int | None = None,
        memory: Any = None,
        batch_size: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.distortion = distortion
        self.intensity = intensity
        self.weighting = weighting
        self.kernel_width = kernel_width
        self.segmenter = segmenter
        self.n_segmentations = n_segmentations
        self.n_samples = n_samples
        self.output = output
        self.image_shape = image_shape
        self.channel_axis = channel_axis
        self.class_names = class_names
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _fit_rows(self, X: Rows, y: Rows) -> Self:
        return pictures_or_arrays(partial(super()._fit_rows, y=y), image_rows(X))

    def _held(self, X: Rows) -> list[HeldImage]:
        return held_images(X, self.image_shape, self.channel_axis)

    def _check_rows(self, X: Rows) -> None:
        shape = self._held(first := read_images(take(X, slice(2))))[0].layout.shape
        width = getattr(self.estimator, "n_features_in_", None)
        if width == np.prod(shape) and len(getattr(first, "shape", ())) > 2:
            raise ValueError(
                "The model was fitted on flat rows. Pass X.reshape(len(X), -1), and "
                f"set image_shape={shape}."
            )

    def _rows_to_keep(self, X: Rows) -> Rows:
        X = sample_of_images(X)
        X = take(X, telling_images([image.last for image in self._held(X)]))
        return [picture.copy() for picture in X] if is_pictures(X) else deepcopy(X)

    def _first_rows(self) -> Rows:
        return first_batch(self._held(self.X_train_))

    def _fit(self, X: Rows) -> None:
        self._known = self._held(X)
        self._n_features_out = int(np.prod(self._known[0].layout.size))

    def _check_queries(self, X: Rows) -> Rows:
        check_is_fitted(self)
        X = read_images(X)
        return X if self.image_shape is None else super()._check_queries(X)

    def _queries(self, X: Rows) -> list[HeldImage]:
        """Return the images in the form that the model took in `fit`."""
        images = images_like(X, self._known[0], self.image_shape)
        if not images[0].is_picture:  # whose mode tells the model its scale
            check_scale(*([x.pixels for x in each] for each in (images, self._known)))
        return images

    def explain(self, X: Rows, y: Rows = None) -> ImageExplanation:
        """Attribute each prediction to the regions of its image.

        Parameters
        ----------
        X : array-like, list of arrays or PIL images, or Dataset
            The images, with the channels and scale of those given to `fit`.
        y : array-like of shape (n_images,) or (n_images, k), optional
            The class, or k classes, to explain for each image. By default, the
            predicted one. More classes cost no more model calls.

        Returns
        -------
        ImageExplanation
        """
        given, X = X, self._check_queries(X)
        # Before each of a million images is looked at.
        n_pixels = np.prod(getattr(X, "shape", 0)) // self._known[0].last.shape[-1]
        check_fits("The result", (3, int(n_pixels)), "Pass fewer images.")
        images = self._queries(X)
        sizes, alone = [image.layout.size for image in images], len(images) == 1
        if y is None or not self._model.is_classifier:
            targets = predicted(self._model, images, self.batch_size)
        else:
            targets = self._targets(X, y, 1)
        shape = 3, targets[0].size, sum(height * width for height, width in sizes)
        check_fits("The result", shape, "Pass fewer images.")

        found = map_blocks(
            partial(self._explain_image, alone=alone),
            images,
            targets.reshape(len(images), -1),
            size=1,
            **({} if alone else self._spread("images", images[0])),
        )
        X = given if hasattr(given, "iloc") else list(X) if is_pictures(X) else X
        return ImageExplanation(
            _images=[image.last for image in images],
            **self._described(X, targets),
            **joined(list(found), sizes, is_one=targets.ndim == 1),
        )

    def transform(self, X: Rows, y: Rows = None) -> Array:
        """Return each pixel's attribution. Positive means support.

        Parameters
        ----------
        X : array-like, list of arrays or PIL images, or Dataset
            The images, with the channels and scale of those given to `fit`.
        y : array-like of shape (n_images,), optional
            The class to explain for each image. By default, the predicted one.

        Returns
        -------
        ndarray of shape (n_images, height * width)
            A map of another size is resampled to that of the first image in `fit`.
        """
        maps = self.explain(X, self._one_column(y)).attribution
        return np.stack([resample(x, self._known[0].layout.size).ravel() for x in maps])

    def score(self, X: Rows, y: Rows = None) -> float:
        """Return the `skxai.metrics.deletion_gap` of the predicted classes.

        Parameters
        ----------
        X : array-like, list of arrays or PIL images, or Dataset
            The images, with the channels and scale of those given to `fit`.
        y : ignored

        Returns
        -------
        float
        """
        why = self.explain(X)
        images = self._queries(read_images(why.queries))
        targets = self._model.encode(why.labels)
        return float(image_gaps(self._model, images, why.attribution, targets).mean())

    def _spread(self, title: str, image: HeldImage) -> dict[str, Any]:
        """Return the options of `map_blocks` for the one loop that has the workers."""
        is_large = bool(np.prod(image.layout.size) >= _PIXELS_WORTH_THREADS)
        return {
            "n_jobs": self.n_jobs,
            "prefer": self._preferred_workers(is_large),
            "progress": title if self.verbose else None,
        }

    def _explain_image(
        self, images: list[HeldImage], targets: Array, *, alone: bool
    ) -> dict[str, Any]:
        """Explain a block of one image, by one surrogate for each segmentation."""
        (image,), is_fade = images, self.distortion == "fade"
        unit = UnitScale(image.last, [x.last for x in self._known] if is_fade else None)
        budget = None if isinstance(self.n_samples, str) else self.n_samples
        given = segmentations(
            self.segmenter,
            self.n_segmentations,
            budget,
            image,
            unit.image,
            FADE_COUNTS if is_fade else COUNTS,
        )
        label_maps = list(map(renumber, given))
        counts = [int(regions.max()) + 1 for regions in label_maps]
        shares = share_budget(counts, budget, usual_samples(image.layout.size))
        size = self.batch_size or self._model.rows_per_call(image.pixels.nbytes)

        fits: list[LinearFit] = []
        found: dict[str, Any] = {"effective_sample_size": 0.0}
        for blends in draw_blends(
            image, unit, label_maps, shares, self.distortion, self.intensity, self._seed
        ):
            spread = self._spread("samples", image) if alone else {}
            outputs = self._call_model(image, blends, targets, size=size, **spread)
            weights = weigh(blends, unit, self.weighting, self.kernel_width, size)
            found["effective_sample_size"] += effective_size(weights)
            if not fits:
                shown = np.argsort(-weights)[spaced(len(weights), _N_NEIGHBOURS)]
                shown = np.resize(shown, _N_NEIGHBOURS)
                found["_neighbours"] = blends.thumbnails(shown)
                found["_neighbour_weights"] = weights[shown]
            fits.append(fit_masks(blends.masks, outputs, weights))

        is_grid = isinstance(self.segmenter, str) and self.segmenter == "grid"
        found |= average(label_maps, fits, by_count=is_grid)
        found["_n_regions"] = found["segments"].max() + 1
        return found | ({"segments": given[0]} if len(given) == 1 else {})

    def _call_model(
        self, image: HeldImage, blends: Blends, targets: Array, **options: Any
    ) -> Array:
        render = blends.renderer()

        def call(masks: Array) -> Array:
            return self._outputs(image.rows(render(masks)), targets)

        def call_on_all() -> Array:
            outputs = map_blocks(call, blends.masks, **options)
            return finite_log_odds(np.concatenate(list(outputs)))

        form = image.form if image.is_picture else None
        return self._cached(call_on_all, blends, form, targets, self.output)
