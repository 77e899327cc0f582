"""LIME for images, with perceptual distortions and weights."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from .._results import ImageExplanation
from .._utils.blocks import check_fits
from .._utils.images import ImageLayout, cast_pixels
from .._utils.parallel import map_blocks
from .._utils.rows import as_rows, n_rows, spaced, take
from .._utils.sklearn_private import Interval, Options, StrOptions
from .._utils.typing import Array, Estimator, Rows
from ..metrics._deletion import image_gaps
from .base import SurrogateExplainer, finite_log_odds
from .blends import Blends
from .distortions import BY_REGION, DISTORTIONS, distort, dithered
from .masks import balanced_masks, share_budget
from .ranges import UnitScale, check_scale, telling_images
from .regression import effective_size, fit_masks
from .segmentation import (
    COUNTS,
    FADE_COUNTS,
    SEGMENTERS,
    overlay,
    renumber,
    segmentations,
    usual_samples,
)
from .weighting import weigh

_N_NEIGHBOURS = 6
_PIXELS_WORTH_THREADS = 64**2


class LimeImageExplainer(ClassNamePrefixFeaturesOutMixin, SurrogateExplainer):
    """Find the regions of an image that a prediction rests on.

    Regions are switched off in many combinations, and a weighted linear model of the
    outputs gives each one's effect (Ribeiro, Singh and Guestrin 2016). Following
    Kleinlein et al. (2022), a region is switched off by a natural distortion, and a
    sample counts for more the more it looks like the image.

    The model always gets images with the shape, dtype and value range of yours.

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
    segmenter : str, callable, array or list of them, default="slic"
        ``"slic"``, ``"quickshift"``, ``"felzenszwalb"``, a function from an image to
        a label map, or one label map of shape (height, width) for every image. The
        explanations for a list are averaged.
    n_segmentations : int or "auto", default="auto"
        How many segmentations, from coarse to fine, to average for a named segmenter.
        ``"auto"`` is up to five for SLIC, as `n_samples` allows, and otherwise one.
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
    }

    def __init__(
        self,
        estimator: Estimator,
        *,
        distortion: str | Callable[[Array, float], Array] = "fade",
        intensity: float = 1.0,
        weighting: str | Callable[[Array, Array], Array] = "ms_ssim",
        kernel_width: float | str = "auto",
        segmenter: Any = "slic",
        n_segmentations: int | str = "auto",
        n_samples: int | str = "auto",
        output: str = "probability",
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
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
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _check_rows(self, X: Rows) -> None:
        layout = ImageLayout.of(X, self.image_shape, self.channel_axis)
        layout.images(take(X, slice(2)))
        width = getattr(self.estimator, "n_features_in_", None)
        if width == np.prod(layout.shape) != X.shape[1]:
            raise ValueError(
                "The model was fitted on flat rows. Pass X.reshape(len(X), -1), and "
                f"set image_shape={layout.shape}."
            )

    def _rows_to_keep(self, X: Rows) -> Rows:
        layout = ImageLayout.of(X, self.image_shape, self.channel_axis)
        return deepcopy(take(X, telling_images(X, layout)))

    def _fit(self, X: Rows) -> None:
        self._layout = ImageLayout.of(X, self.image_shape, self.channel_axis)
        self._known = self._layout.to_last(self._layout.images(X))
        self._n_features_out = int(np.prod(self._layout.size))

    def explain(self, X: Rows, y: Rows = None) -> ImageExplanation:
        """Attribute each prediction to the regions of its image.

        Parameters
        ----------
        X : array-like or list of PIL images
            The images, in the form of those given to `fit`.
        y : array-like of shape (n_images,) or (n_images, k), optional
            The class, or k classes, to explain for each image. By default, the
            predicted one. More classes cost no more model calls.

        Returns
        -------
        ImageExplanation
        """
        X = self._check_queries(X)
        n_maps = 3 * (n_rows(X) if y is None else np.size(y))
        check_fits("The result", (n_maps, *self._layout.size), "Pass fewer images.")
        images = self._layout.images(X)
        check_scale(images, self._known)
        targets = self._targets(X, y, self._samples_per_batch(images))
        columns, form = targets.reshape(len(images), -1), take(X, slice(0))
        alone = len(images) == 1

        found = list(
            map_blocks(
                partial(self._explain_image, form=form, alone=alone),
                images,
                columns,
                size=1,
                **({} if alone else self._spread("images")),
            )
        )
        fields = {name: np.stack([one[name] for one in found]) for name in found[0]}
        if targets.ndim == 1:
            for name in "attribution", "std_error", "intercept", "r2":
                fields[name] = fields[name][:, 0]
        return ImageExplanation(
            labels=self._model.decode(targets),
            units=self._units,
            queries=X,
            _images=self._layout.to_last(images),
            **fields,
        )

    def transform(self, X: Rows, y: Rows = None) -> Array:
        """Return each pixel's attribution. Positive means support.

        Parameters
        ----------
        X : array-like or list of PIL images
            The images, in the form of those given to `fit`.
        y : array-like of shape (n_images,), optional
            The class to explain for each image. By default, the predicted one.

        Returns
        -------
        ndarray of shape (n_images, height * width)
        """
        attribution = self.explain(X, self._one_column(y)).attribution
        return attribution.reshape(len(attribution), -1)

    def score(self, X: Rows, y: Rows = None) -> float:
        """Return the `skxai.metrics.deletion_gap` of the predicted classes.

        Parameters
        ----------
        X : array-like or list of PIL images
            The images, in the form of those given to `fit`.
        y : ignored

        Returns
        -------
        float
        """
        why = self.explain(X)
        targets = self._model.encode(why.labels)
        gaps = image_gaps(
            self._model, why.queries, why.attribution, targets, self._layout
        )
        return float(gaps.mean())

    def _spread(self, title: str) -> dict[str, Any]:
        """Return the options of `map_blocks` for the one loop that has the workers."""
        is_large = self._n_features_out >= _PIXELS_WORTH_THREADS
        return {
            "n_jobs": self.n_jobs,
            "prefer": self._preferred_workers(is_large),
            "progress": title if self.verbose else None,
        }

    def _samples_per_batch(self, images: Array) -> int:
        return self.batch_size or self._model.rows_per_call(images[0].nbytes)

    def _explain_image(
        self, images: Array, targets: Array, *, form: Rows, alone: bool
    ) -> dict[str, Array]:
        """Explain a block of one image, by one surrogate for each segmentation."""
        image = np.ascontiguousarray(images[0])
        is_fade = self.distortion == "fade"
        unit = UnitScale(self._layout.to_last(image), self._known if is_fade else None)
        budget = None if isinstance(self.n_samples, str) else self.n_samples
        label_maps = segmentations(
            self.segmenter,
            self.n_segmentations,
            budget,
            image,
            unit.image,
            FADE_COUNTS if is_fade else COUNTS,
        )
        all_blends = self._sample(
            image, unit, [renumber(m) for m in label_maps], budget
        )
        outputs = [self._call_model(b, targets, form, alone=alone) for b in all_blends]
        size = self._samples_per_batch(images)
        weights = [
            weigh(blends, unit, self.weighting, self.kernel_width, size)
            for blends in all_blends
        ]

        fits = []
        attribution, variance = np.zeros((2, targets.size, *self._layout.size))
        for blends, output, weight in zip(all_blends, outputs, weights, strict=True):
            fit = fit_masks(blends.masks, output, weight)
            attribution += fit.coef.T[:, blends.regions]
            variance += np.square(fit.std_error.T)[:, blends.regions]
            fits.append(fit)

        first = all_blends[0]
        shown = np.argsort(-weights[0])[spaced(len(first.masks), _N_NEIGHBOURS)]
        shown = np.resize(shown, _N_NEIGHBOURS)
        return {
            "attribution": attribution / len(fits),
            "std_error": np.sqrt(variance) / len(fits),
            "segments": label_maps[0]
            if len(fits) == 1
            else overlay([blends.regions for blends in all_blends]),
            "intercept": np.mean([fit.intercept for fit in fits], axis=0),
            "r2": np.mean([fit.r2 for fit in fits], axis=0),
            "effective_sample_size": np.sum([effective_size(w) for w in weights]),
            "_n_regions": np.mean([len(fit.coef) for fit in fits]),
            "_neighbours": first.thumbnails(shown),
            "_neighbour_weights": weights[0][shown],
        }

    def _sample(
        self, image: Array, unit: UnitScale, label_maps: list[Array], budget: int | None
    ) -> list[Blends]:
        """Share the budget among the segmentations, and draw their masks."""
        counts = [int(regions.max()) + 1 for regions in label_maps]
        shares = share_budget(counts, budget, usual_samples(self._layout.size))
        rng = np.random.default_rng(self._seed)
        all_blends, distorted = [], None
        for regions, count, share in zip(label_maps, counts, shares, strict=True):
            if distorted is None or self.distortion in BY_REGION:
                distorted = self._distort(image, unit, regions)
                is_changed = self._layout.to_last(distorted != image).any(axis=-1)
            varies = np.bincount(regions[is_changed], minlength=count) > 0
            masks = balanced_masks(varies, int(share), rng)
            all_blends.append(Blends(self._layout, image, distorted, regions, masks))
        return all_blends

    def _distort(self, image: Array, unit: UnitScale, regions: Array) -> Array:
        if callable(self.distortion):
            values = as_rows(self.distortion(image.copy(), self.intensity))
            if values.shape != image.shape:
                raise ValueError(
                    f"distortion turned an image of shape {image.shape} into one of "
                    f"shape {values.shape}."
                )
        else:
            scaled = distort(
                self.distortion, unit.image, regions, self.intensity, self._seed
            )
            values = unit.undo(scaled)
            if self.distortion == "fade" and image.dtype.kind != "f":
                values = dithered(values, unit.span, self._seed)
            values = self._layout.from_last(values)
        return np.ascontiguousarray(cast_pixels(values, image.dtype))

    def _call_model(
        self, blends: Blends, targets: Array, form: Rows, *, alone: bool
    ) -> Array:
        render = blends.renderer()

        def call(masks: Array) -> Array:
            return self._outputs(self._layout.rows(render(masks), form), targets)

        def call_on_all() -> Array:
            outputs = map_blocks(
                call,
                blends.masks,
                size=self._samples_per_batch(blends.image[None]),
                **(self._spread("samples") if alone else {}),
            )
            return finite_log_odds(np.concatenate(list(outputs)))

        return self._cached(call_on_all, blends, targets, self.output)
