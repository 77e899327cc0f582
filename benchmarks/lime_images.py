"""LimeImageExplainer against lime, and the experiment of Kleinlein et al. (2022)."""

import tempfile
import time
from itertools import product
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytorch_msssim
import torch
from common import cifar10, main, memory, timed
from lime import lime_image
from PIL import Image, ImageOps
from resnet import ResNet18
from scipy.ndimage import gaussian_filter
from scipy.special import softmax
from skorch import NeuralNetClassifier
from torch import nn

import skxai
from skxai import LimeImageExplainer
from skxai._surrogate.blends import Blends
from skxai._surrogate.distortions import blur
from skxai._surrogate.masks import balanced_masks
from skxai._surrogate.ranges import UnitScale
from skxai._surrogate.segmentation import renumber, segmentations
from skxai._utils.images import ImageLayout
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
    image = photographs(data, 1)[0]
    unit = UnitScale(image)
    for name in "slic", "quickshift":
        regions = renumber(segmentations(name, 1, None, image, unit.image)[0])
        masks = balanced_masks(
            np.ones(regions.max() + 1, bool), 1000, np.random.default_rng(0)
        )
        layout = ImageLayout(image.shape, -1)
        blends = Blends(layout, unit.image, blur(unit.image, 20), regions, masks)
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


def defaults(data):
    """Each side's defaults, with ResNet-18 on eight photographs"""
    net, X = resnet(), photographs(data, 8)
    y = net.predict(X)
    for name, explain in {
        "skxai": lambda X: LimeImageExplainer(net).fit(X).explain(X, y).attribution,
        "lime": lambda X: lime_maps(net.predict_proba, X, y),
    }.items():
        seconds, maps = timed(lambda: explain(X), 1)
        distances = explanation_distance(maps, explain(noisy(X, 0.05)), scale_free=True)
        yield {
            "method": name,
            "seconds an image": seconds / len(X),
            "median distance": np.median(distances),
            "gap, mean colour": deletion_gap(net, X, maps),
            "gap, mid grey": deletion_gap(net, X, maps, background=0.5),
        }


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


def distorted_copies(image):
    mean = image.mean(axis=(0, 1))
    return np.array(
        [noisy(image, deviation) for deviation in (0.02, 0.04, 0.08, 0.16)]
        + [gaussian_filter(image, (sigma, sigma, 0)) for sigma in (0.5, 1, 2, 4)]
        + [mean + left * (image - mean) for left in (0.85, 0.7, 0.55, 0.4)],
        np.float32,
    )


@memory.cache
def one_photograph(image, sampler, code):
    """Results are cached by photograph, sampler and code, so a run can be resumed."""
    net, X = resnet(), np.concatenate([image[None], distorted_copies(image)])
    y, calls = net.predict(X[:1]).repeat(len(X)), tempfile.TemporaryDirectory()
    rows = []
    for name, width in {"cosine": 0.25 * 2**0.5, "ms_ssim": "auto"}.items():
        explainer = LimeImageExplainer(
            net,
            distortion=sampler,
            weighting=name,
            kernel_width=width,
            memory=calls.name,
        ).set_params(n_segmentations=1, n_samples=88)
        maps = explainer.fit(X).explain(X, y).attribution
        reseeded = explainer.set_params(random_state=1).fit(X).explain(X[:1], y[:1])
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
                "deletion gap": deletion_gap(net, X[:1], maps[:1]),
            }
        )
    calls.cleanup()
    return rows


def code_hash():
    """Hash skxai and these benchmarks, on which every cached result depends."""
    here = Path(__file__)
    files = [
        *sorted(Path(skxai.__file__).parent.rglob("*.py")),
        here,
        here.with_name("resnet.py"),
    ]
    return joblib.hash([file.read_bytes() for file in files])


def paper(data):
    """Eight photographs, each with 3 distortions at 4 levels"""
    jobs = product(photographs(data, 8), SAMPLERS, [code_hash()])
    rows = pd.DataFrame([row for job in jobs for row in one_photograph(*job)])
    means = rows.groupby(["sampler", "weighting"], sort=False).mean()
    return means.reset_index().to_dict("records")


if __name__ == "__main__":
    main(weighting, defaults, overhead, paper)
