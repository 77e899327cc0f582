"""LimeImageExplainer against lime and shap, and the published experiment."""

import tempfile
import time
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytorch_msssim
import torch
from common import cifar10, main, memory, peak_mb, timed
from lime import lime_image
from PIL import Image, ImageOps
from resnet import ResNet18
from scipy.ndimage import gaussian_filter, uniform_filter
from scipy.special import softmax
from skorch import NeuralNetClassifier
from torch import nn

from skxai import LimeImageExplainer
from skxai._surrogate.blends import Blends
from skxai._surrogate.distortions import blur
from skxai._surrogate.masks import balanced_masks
from skxai._surrogate.ranges import UnitScale
from skxai._surrogate.segmentation import segmentations
from skxai._utils.image_rows import held_images
from skxai._utils.images import renumber
from skxai.metrics import deletion_gap, explanation_distance

lime_image.tqdm = iter
SAMPLERS = ["mean", "blur", "noise", "contrast", "fade"]


class Classifier(nn.Module):
    """ResNet-18 on channels-last images in [0, 1], the fastest layout for both."""

    def __init__(self):
        super().__init__()
        self.resnet = ResNet18().to(memory_format=torch.channels_last)

    def forward(self, x):
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        x = ((x.float() - mean) / deviation).permute(0, 3, 1, 2)
        return self.resnet(x.contiguous(memory_format=torch.channels_last))


@cache
def resnet():
    return NeuralNetClassifier(Classifier(), criterion=nn.CrossEntropyLoss).initialize()


def photographs(data, n):
    files = sorted((data / "kodak").glob("*.png"))[:n]
    crops = [
        ImageOps.fit(Image.open(file).convert("RGB"), (224, 224)) for file in files
    ]
    return np.array(crops, np.float32) / 255


def noisy(X, deviation):
    noise = np.random.default_rng(0).normal(0, deviation, X.shape)
    return np.clip(X + noise, 0, 1).astype(X.dtype)


def lime_maps(predict, X, y):
    maps = []
    for image, label in zip(X, y, strict=True):
        found = lime_image.LimeImageExplainer(random_state=0).explain_instance(
            image, predict, labels=[label], top_labels=None
        )
        weights = [weight for _, weight in sorted(found.local_exp[label])]
        maps.append(np.array(weights)[found.segments])
    return np.array(maps)


def weighting(data):
    """MS-SSIM of 1,000 samples at 224 x 224"""
    (image,) = held_images(photographs(data, 1), None, None)
    unit = UnitScale(image.pixels)
    for name in "slic", "quickshift":
        regions = renumber(segmentations(name, 1, None, image, unit.image)[0])
        masks = balanced_masks(
            np.ones(regions.max() + 1, bool), 1000, np.random.default_rng(0)
        )
        blends = Blends(image.layout, unit.image, blur(unit.image, 20), regions, masks)
        ours, found = timed(lambda: blends.ms_ssim(UnitScale(unit.image)))
        samples = torch.tensor(blends.renderer()(masks)).permute(0, 3, 1, 2)
        original = torch.tensor(unit.image).permute(2, 0, 1)

        def peer(size, form):
            pairs = (
                [x.contiguous(memory_format=form) for x in (b, original.expand_as(b))]
                for b in samples.split(size)
            )
            return torch.cat([pytorch_msssim.ms_ssim(*p, 1, False) for p in pairs])

        forms = torch.contiguous_format, torch.channels_last
        runs = [timed(lambda: peer(*best), 1) for best in product([2, 8], forms)]
        theirs, expected = min(runs, key=lambda run: run[0])
        yield {
            "regions": f"{masks.shape[1]} ({name})",
            "skxai s": ours,
            "pytorch-msssim s": theirs,
            "ratio": theirs / ours,
            "largest difference": abs(found - expected.numpy()).max(),
        }


@memory.cache
def peer_map(method, image, label):
    """The peers' maps are cached, so that a run can be resumed."""
    predict = resnet().predict_proba
    if method == "lime":
        return lime_maps(predict, [image], [label])[0]
    import shap

    if method == "shap, blur":  # its "blur(128,128)", without OpenCV
        fill = uniform_filter(image, (128, 128, 0), mode="mirror")
    else:
        fill = np.broadcast_to(image.mean(axis=(0, 1)), image.shape).copy()
    np.random.seed(0)  # noqa: NPY002
    masker = shap.maskers.Image(fill, image.shape)
    explainer = shap.PartitionExplainer(lambda X: predict(X)[:, label], masker)
    found = explainer(image[None], max_evals=320, batch_size=8, silent=True)
    return found.values[0].sum(axis=-1)


def maps_of(method, X, y):
    if method == "skxai":
        return LimeImageExplainer(resnet()).fit(X).explain(X, y).attribution
    return np.array([peer_map(method, *pair) for pair in zip(X, y, strict=True)])


def gaps_of(X, maps):
    """Return each image's gap, with the mean colour and with mid grey."""
    return np.array(
        [
            [
                deletion_gap(resnet(), x[None], m[None], background=b)
                for b in (None, 0.5)
            ]
            for x, m in zip(X, maps, strict=True)
        ]
    )


def speed(data):
    """ResNet-18 on two photographs: 320 model calls an image, against lime's 1,000"""
    net, X = resnet(), photographs(data, 2)
    y = net.predict(X)
    ours = timed(lambda: maps_of("skxai", X, y), 1)[0]
    theirs = timed(lambda: lime_maps(net.predict_proba, X, y), 1)[0]
    yield {"skxai s": ours / len(X), "lime s": theirs / len(X), "ratio": theirs / ours}


def against_lime(data):
    """Eight photographs, each side's defaults: 320 model calls against 1,000"""
    X = photographs(data, 8)
    y = resnet().predict(X)
    for method in "skxai", "lime":
        maps, others = (maps_of(method, images, y) for images in (X, noisy(X, 0.05)))
        gaps = gaps_of(X, maps).mean(axis=0)
        yield {
            "method": method,
            "change": np.median(explanation_distance(maps, others, scale_free=True)),
            "gap, mean colour": gaps[0],
            "gap, mid grey": gaps[1],
        }


def against_shap(data):
    """Sixteen photographs, 320 model calls each, and shap's Partition explainer"""
    X = photographs(data, 16)
    y = resnet().predict(X)
    methods = "skxai", "shap, blur", "shap, mean colour"
    gaps = {method: gaps_of(X, maps_of(method, X, y)) for method in methods}
    for method, found in gaps.items():
        leads = gaps["skxai"] - found
        for i, fill in enumerate(["mean colour", "mid grey"]):
            yield {
                "method": method,
                "deleted to": fill,
                "gap": found[:, i].mean(),
                "skxai's ratio": gaps["skxai"][:, i].mean() / found[:, i].mean(),
                "error of its lead": leads[:, i].std(ddof=1) / len(X) ** 0.5,
            }


def megapixels(data):
    """A photograph of 3,000 x 4,000 pixels, and a model that takes no time"""
    with Image.open(data / "kodak" / "kodim01.png") as file:
        X = np.array(file.convert("RGB").resize((4000, 3000)))[None]

    def explain():
        explainer = LimeImageExplainer(lambda X: X[:, ::200, ::200].std(axis=(1, 2, 3)))
        explainer.fit(X).explain(X)

    yield {"seconds": timed(explain, 1)[0], "peak MB": peak_mb(explain)}


def overhead(data):
    """Time outside a linear model, on 32 x 32 images"""
    X = cifar10(data)[0][:20].transpose(0, 2, 3, 1)
    X = np.ascontiguousarray((X - X.min()) / np.ptp(X))
    weights = np.random.default_rng(0).normal(size=(X[0].size, 10)).astype(np.float32)
    inside = []

    def model(batch):
        start = time.perf_counter()
        proba = softmax(batch.reshape(len(batch), -1) @ weights / 10, axis=1)
        inside.append(time.perf_counter() - start)
        return proba

    def outside(function):
        inside.clear()
        return timed(function, 1)[0] - sum(inside)

    y = model(X).argmax(axis=1)
    for name, explain in {
        "skxai": lambda: LimeImageExplainer(model).fit(X).explain(X),
        "lime": lambda: lime_maps(model, X, y),
    }.items():
        best = min(outside(explain) for _ in range(3))
        yield {"method": name, "ms an image": 1000 * best / len(X)}


def distorted_copies(image, levels):
    mean = image.mean(axis=(0, 1))
    copies = (
        [noisy(image, deviation) for deviation in (0.02, 0.04, 0.08, 0.16)],
        [gaussian_filter(image, (sigma, sigma, 0)) for sigma in (0.5, 1, 2, 4)],
        [mean + left * (image - mean) for left in (0.85, 0.7, 0.55, 0.4)],
    )
    return np.array([kind[level] for kind in copies for level in levels], np.float32)


def one_photograph(model, image, sampler, levels, n_samples):
    X = np.concatenate([image[None], distorted_copies(image, levels)])
    predict = getattr(model, "predict_proba", model)
    # The two weightings share their model calls, which go when this function ends.
    y, calls = predict(X[:1]).argmax(), tempfile.TemporaryDirectory()
    rows = []
    for name, width in {"cosine": 0.25 * 2**0.5, "ms_ssim": "auto"}.items():
        explainer = LimeImageExplainer(
            model,
            distortion=sampler,
            weighting=name,
            kernel_width=width,
            memory=calls.name,
        ).set_params(segmenter="slic", n_segmentations=1, n_samples=n_samples)
        maps = explainer.fit(X).explain(X, y).attribution
        reseeded = explainer.set_params(random_state=1).fit(X).explain(X[:1], y)
        pair = maps[:1].repeat(len(X) - 1, axis=0), maps[1:]
        rows.append(
            {
                "sampler": sampler,
                "weighting": name,
                "paper's distance x 1000": 1000 * explanation_distance(*pair).mean(),
                "scale-free": explanation_distance(*pair, scale_free=True).mean(),
                "between seeds": explanation_distance(
                    maps[:1], reseeded, scale_free=True
                )[0],
                "deletion gap": deletion_gap(model, X[:1], maps[:1], y),
            }
        )
    calls.cleanup()
    return rows


def published(model, X, levels, n_samples):
    jobs = product(X, SAMPLERS)
    rows = [one_photograph(model, *job, levels, n_samples) for job in jobs]
    table = pd.DataFrame([row for pair in rows for row in pair])
    means = table.groupby(["sampler", "weighting"], sort=False).mean()
    return means.reset_index().to_dict("records")


def paper(data):
    """ResNet-18 on eight photographs, each with 3 distortions at 4 levels"""
    return published(resnet(), photographs(data, 8), range(4), 88)


@cache
def vit_module():
    from transformers import ViTForImageClassification

    name = "google/vit-base-patch16-224"
    return ViTForImageClassification.from_pretrained(name, dtype=torch.bfloat16).eval()


@torch.inference_mode()
def vit(batch):
    pixels = torch.tensor(2 * batch - 1).permute(0, 3, 1, 2).bfloat16()
    return vit_module()(pixels).logits.double().softmax(1).numpy()


def paper_on_vit(data):
    """ViT-B/16 in bfloat16 on two photographs, each with 3 distortions at 1 level"""
    return published(vit, photographs(data, 2), [2], 40)


if __name__ == "__main__":
    main(
        speed,
        against_lime,
        against_shap,
        megapixels,
        overhead,
        weighting,
        paper,
        paper_on_vit,
    )
