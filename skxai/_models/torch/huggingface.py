"""A transformers pipeline as a scikit-learn Pipeline that ends in a skorch net."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import narwhals as nw
import numpy as np
import torch
from PIL import Image
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import Pipeline
from torch.utils.data import Dataset

from ..._utils.images import find_channel_axis
from ..._utils.rows import LABEL_KEYS, as_rows, is_dataset, is_frame
from ..._utils.typing import Array, Rows
from .wrapping import public, wrap_module


class _Fixed(TransformerMixin, BaseEstimator):
    """A step that has nothing to learn."""

    def fit(self, X: Rows, y: Rows = None) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True


@public
class Tokenize(_Fixed):
    """Turns texts, or dicts of ``"text"`` and ``"text_pair"``, into padded tokens."""

    def __init__(self, tokenizer: Any, max_length: int | None = None) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length

    def transform(self, X: Rows) -> dict[str, Array]:
        rows = _items(_text_columns(X) if is_frame(X) else X, "text")
        if isinstance(rows[0], Mapping):
            keys = [key for key in ("text", "text_pair") if key in rows[0]]
            rows = [[row[key] for key in keys] for row in rows]
        table = np.array(rows, dtype=object).reshape(len(rows), -1)
        if table.shape[1] not in (1, 2) or not all(
            isinstance(x, str) for x in table.flat
        ):
            raise ValueError(
                "X must hold texts, or pairs of them, with none missing. Its first "
                f"row is {rows[0]!r:.60}."
            )
        tokens = self.tokenizer(
            *table.T.tolist(),
            padding=True,
            truncation=True,
            max_length=self.max_length,
            return_attention_mask=True,
        )
        return {name: np.array(values) for name, values in tokens.items()}


@public
class ProcessImages(_Fixed):
    """Turns pictures, their arrays or their paths into pixel values, lazily."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def transform(self, X: Rows) -> Dataset[Any]:
        return PixelValues(as_rows(X), self.processor)


@public
class PixelValues(Dataset[Any]):
    """A Dataset that runs an image processor on each picture as it is read."""

    def __init__(self, images: Rows, processor: Any) -> None:
        self.images = images if is_dataset(images) else _items(images, "image")
        self.processor = processor

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        image, label = self.images[index], np.nan
        if isinstance(image, Mapping):
            image, label = (
                image["image"],
                image.get("labels", image.get("label", label)),
            )
        elif isinstance(image, tuple):
            image, label = image
        pixels = self.processor(images=_as_picture(image), return_tensors="pt")
        return pixels["pixel_values"][0], label


def _text_columns(frame: Rows) -> Array:
    """Return a frame's texts or pairs, without its labels or other columns."""
    frame = nw.from_native(frame)
    names = [name for name in frame.columns if name not in LABEL_KEYS]
    if "text" in names:
        others = [n for n in names if n != "text" and isinstance(frame[n][0], str)]
        if others and "text_pair" not in others:
            raise ValueError(
                f"X has the columns 'text' and {others[0]!r}. Pass X['text'] alone, or "
                "name the second text of each pair 'text_pair'."
            )
        names = ["text", "text_pair"][: 1 + bool(others)]
    return np.column_stack([frame[name].to_numpy() for name in names])


def _items(X: Rows, column: str) -> list[Any]:
    """List the rows of any container. A dict of columns gives dicts."""
    X = as_rows(X)
    if isinstance(X, Mapping):
        if column not in X:
            raise ValueError(f"X needs the key {column!r}, but has {list(X)}.")
        return [dict(zip(X, row, strict=True)) for row in zip(*X.values(), strict=True)]
    if is_dataset(X):
        return [X[i] for i in range(len(X))]
    return X if isinstance(X, list) else list(np.asarray(X))


def _as_picture(image: Any) -> Image.Image:
    if isinstance(image, str | Path):
        with Image.open(image) as file:
            return file.convert("RGB")
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        if pixels.dtype.kind == "f" and pixels.max() <= 1:
            pixels = pixels * 255
        if not (pixels.min() >= 0 and pixels.max() <= 255):
            raise ValueError(
                "Pixels must lie between 0 and 255, or 0 and 1. The pipeline's image "
                "processor standardises them itself."
            )
        if find_channel_axis(pixels.shape, -1 if pixels.shape[-1] == 3 else None) == 0:
            pixels = np.moveaxis(pixels, 0, -1)
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        image = Image.fromarray(pixels.round().astype(np.uint8))
    return image.convert("RGB")


def wrap_pipeline(pipeline: Any, criterion: Any, classes: Rows) -> Pipeline:
    """Return a fitted Pipeline of copies of the preprocessing and the model."""
    kinds = {cls.__name__ for cls in type(pipeline).__mro__}
    if not kinds & {"TextClassificationPipeline", "ImageClassificationPipeline"}:
        raise ValueError(
            "wrap takes a text-classification or image-classification pipeline, but "
            f"got a {type(pipeline).__name__}. Wrap a module that gives one vector of "
            "logits for each row instead."
        )
    net = wrap_module(pipeline.model, criterion, classes)
    if "ImageClassificationPipeline" in kinds:
        step = ProcessImages(deepcopy(pipeline.image_processor))
        return Pipeline([("processor", step), ("net", net)])

    tokenizer, config = deepcopy(pipeline.tokenizer), net.module_.config
    # A pipeline runs each text alone, so it may have no way to pad, or a wrong one.
    tokenizer.padding_side = "right"
    if config.pad_token_id is None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        config.pad_token_id = tokenizer.pad_token_id
    elif tokenizer.pad_token is None:
        tokenizer.pad_token_id = config.pad_token_id
    n_positions = getattr(config, "max_position_embeddings", 0)
    for name, part in net.module_.named_modules():
        if name.endswith("position_embeddings") and hasattr(part, "padding_idx"):
            # RoBERTa's positions start after that of its padding.
            n_positions -= 0 if part.padding_idx is None else part.padding_idx + 1
    limits = tokenizer.model_max_length, n_positions
    max_length = min((n for n in limits if 0 < n < 2**31), default=None)
    return Pipeline([("tokenizer", Tokenize(tokenizer, max_length)), ("net", net)])
