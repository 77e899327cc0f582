"""Finding wrong labels, against cleanlab on five-fold predictions."""

from copy import deepcopy

import common
import numpy as np
from catboost import CatBoostClassifier
from cleanlab.rank import get_label_quality_scores
from lightgbm import LGBMClassifier
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import OrdinalEncoder, scale
from xgboost import XGBClassifier

from skxai import InfluenceExplainer

N_ROWS = 4000


def census(data):
    X, y = common.adult(data)
    words = X.select_dtypes(exclude="number").columns
    X[words] = OrdinalEncoder(encoded_missing_value=-1).fit_transform(X[words])
    return scale(X.to_numpy(float)), (y == ">50K").astype(int)


def ranking_cases(data):
    """Yield a data set's name, an unfitted model, and the rows and their labels."""
    spam, is_spam = common.spambase(data)
    texts, kinds = common.sms_spam(data)
    digits, digit = common.mnist(data)
    tables = {
        "Spambase": (scale(spam)[:N_ROWS], is_spam[:N_ROWS]),
        "Adult": tuple(part[:N_ROWS] for part in census(data)),
        "MNIST, 16 components": (
            PCA(16, random_state=0).fit_transform(digits[:N_ROWS].astype(float)),
            digit[:N_ROWS],
        ),
    }
    linear = LogisticRegression(max_iter=1000)
    for name, words in [
        ("SMS, TF-IDF", TfidfVectorizer()),
        ("SMS, 1,000 words", CountVectorizer(max_features=1000, dtype=np.float64)),
    ]:
        yield name, linear, words.fit_transform(texts), (kinds == "spam").astype(int)
    yield (
        "MNIST",
        LogisticRegression(C=0.1, max_iter=1000),
        digits[:N_ROWS],
        digit[:N_ROWS],
    )
    for name, (X, y) in tables.items():
        for model in (
            linear,
            RandomForestClassifier(random_state=0),
            HistGradientBoostingClassifier(random_state=0),
            XGBClassifier(),
            LGBMClassifier(verbose=-1),
            CatBoostClassifier(100, logging_level="Silent", allow_writing_files=False),
        ):
            yield name, model, X, y


def ranking(data):
    """Ranking 10% of flipped labels from a fitted model, best of three runs each"""
    for name, model, X, y in ranking_cases(data):
        flipped, y = common.flip_labels(y)
        fitted = deepcopy(model).fit(X, y)
        ours = common.timed(
            lambda: InfluenceExplainer(fitted).fit(X, y).mislabel_scores()
        )
        theirs = common.timed(
            lambda: (
                -get_label_quality_scores(
                    y, cross_val_predict(model, X, y, method="predict_proba")
                )
            )
        )
        yield {
            "data": name,
            "model": type(model).__name__,
            "skxai AUC": roc_auc_score(flipped, ours[1]),
            "cleanlab AUC": roc_auc_score(flipped, theirs[1]),
            "skxai s": ours[0],
            "cleanlab s": theirs[0],
            "ratio": theirs[0] / ours[0],
        }


if __name__ == "__main__":
    common.main(ranking)
