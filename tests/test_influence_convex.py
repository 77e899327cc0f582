"""Influence for linear and kernel models, against real refits."""

from functools import partial

import numpy as np
import pytest
import refits
from helpers import blobs
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import logit
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_diabetes
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss, mean_tweedie_deviance, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import ComplementNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC, LinearSVR

from skxai import InfluenceExplainer

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")
TIGHT = {"tol": 1e-10, "max_iter": 100_000}
SGD = {"alpha": 0.1, "tol": None, "max_iter": 3000, "random_state": 0}


def logistic(solver="newton-cg", l1_ratio=0, **params):
    if l1_ratio and lm.LogisticRegression().get_params().get("penalty") == "l2":
        params["penalty"] = "l1" if l1_ratio == 1 else "elasticnet"
    if l1_ratio and params.get("penalty") != "l1":
        params["l1_ratio"] = l1_ratio
    return lm.LogisticRegression(solver=solver, random_state=0, **TIGHT | params)


def data(n_classes=0, n=200, width=6):
    """Training rows, their labels and weights, and queries."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + 10, width))
    signal = X[:, :3] @ rng.normal(size=(3, max(n_classes, 1)))
    noisy = signal + rng.normal(size=signal.shape)
    y = noisy.argmax(axis=1) if n_classes else np.exp(noisy[:, 0] / 3)
    return X[:n], y[:n], rng.uniform(0.5, 2, n), X[n:]


def output(model, X, labels):
    if not is_classifier(model):
        return model.predict(X)
    decision = model.decision_function(X)
    if decision.ndim == 1:
        return decision * (2 * labels - 1)
    if hasattr(model, "predict_proba"):
        decision = logit(model.predict_proba(X))
    return decision[np.arange(len(X)), labels]


def without(estimator, X, y, weights, row):
    keep = np.arange(len(y)) != row
    return clone(estimator).fit(X[keep], y[keep], sample_weight=weights[keep])


def refit_error(estimator, X, y, weights, queries, refitted=None, **options):
    """The relative error of the scores of the 8 most influential rows."""
    explainer = InfluenceExplainer(estimator, **options).fit(X, y, weights)
    model, scores = explainer.estimator_, explainer.transform(queries)
    refitted = refitted(model) if refitted else estimator
    labels, rows = model.predict(queries), np.argsort(-np.abs(scores).sum(axis=0))[:8]
    found, real = [], []
    for row in rows:
        twin = without(refitted, X, y, weights, row)
        # Lasso's active set and SVC's votes are held fixed.
        if not np.array_equal(*(getattr(m, "coef_", 1) != 0 for m in (model, twin))):
            continue
        change = output(model, queries, labels) - output(twin, queries, labels)
        same_votes = (np.abs(change) < 0.5) | (not isinstance(model, SVC))
        found.append(scores[same_votes, row])
        real.append(change[same_votes])
    found, real = np.concatenate(found), np.concatenate(real)
    return np.linalg.norm(found - real) / np.linalg.norm(real)


WEIGHTED = {"class_weight": {0: 2, 1: 0.7}}
CASES = [
    (lm.Ridge(3), 0, 1e-8),
    (lm.Ridge(3, fit_intercept=False), 0, 1e-8),
    (lm.Ridge(3, positive=True, tol=1e-12), 0, 1e-5),
    (lm.LinearRegression(), 0, 1e-8),
    (lm.RidgeClassifier(3, **WEIGHTED), 2, 1e-8),
    (lm.RidgeClassifier(3, **WEIGHTED), 3, 1e-8),
    (lm.Lasso(0.06, **TIGHT), 0, 1e-6),
    (lm.ElasticNet(0.12, **TIGHT), 0, 1e-2),
    (lm.PoissonRegressor(alpha=0.1, **TIGHT), 0, 0.02),
    (lm.GammaRegressor(alpha=0.1, **TIGHT), 0, 0.02),
    (lm.TweedieRegressor(power=1.5, alpha=0.1, **TIGHT), 0, 0.02),
    (lm.TweedieRegressor(power=0, alpha=0.1, **TIGHT), 0, 0.01),
    *(
        (logistic(solver, **WEIGHTED), 2, 0.06)
        for solver in ("lbfgs", "newton-cholesky", "sag", "saga")
    ),
    (logistic("liblinear", C=0.05, intercept_scaling=2), 2, 0.02),
    (logistic("liblinear", 1, C=0.1), 2, 0.05),
    (logistic("saga", 0.5, C=0.05), 3, 0.05),
    (logistic(C=1e12), 3, 0.1),
    (logistic(**WEIGHTED), 3, 0.08),
    (logistic(fit_intercept=False), 3, 0.08),
    (LinearSVC(C=0.1, **WEIGHTED, **TIGHT), 2, 0.1),
    (LinearSVC(C=0.1, **WEIGHTED, **TIGHT), 3, 0.04),
    (LinearSVC(C=0.1, loss="hinge", random_state=0, **TIGHT), 2, 0.015),
    (lm.SGDClassifier("log_loss", **SGD, **WEIGHTED), 2, 0.05),
    (lm.SGDClassifier("log_loss", **SGD, **WEIGHTED), 3, 0.05),
    (lm.SGDClassifier("modified_huber", **SGD), 2, 0.08),
    (lm.SGDClassifier("hinge", **SGD), 2, 0.08),
    (lm.SGDRegressor(learning_rate="optimal", **SGD | {"alpha": 1}), 0, 0.05),
    (lm.SGDRegressor("huber", epsilon=0.5, learning_rate="optimal", **SGD), 0, 0.05),
    (KernelRidge(alpha=0.5, kernel="rbf"), 0, 1e-8),
    (KernelRidge(alpha=0.5, kernel="poly", degree=2), 0, 1e-8),
    (SVC(gamma=0.1, tol=1e-8, **WEIGHTED), 2, 0.02),
    (SVC(gamma=0.1, tol=1e-8), 3, 0.02),
    (SVR(gamma=0.1, tol=1e-8), 0, 0.02),
    (SVR(kernel="linear", C=10, tol=1e-6), 0, 0.02),
    (LinearSVR(random_state=0, **TIGHT), 0, 0.02),
    (
        LinearSVR(epsilon=0.2, C=0.1, intercept_scaling=3, random_state=0, **TIGHT),
        0,
        0.03,
    ),
    (LinearSVR(loss="squared_epsilon_insensitive", epsilon=0.1, **TIGHT), 0, 0.1),
    (lm.HuberRegressor(), 0, 0.06),
    (lm.HuberRegressor(epsilon=2, alpha=20, fit_intercept=False), 0, 0.04),
]


@pytest.mark.parametrize(
    ("estimator", "n_classes", "limit"), CASES, ids=lambda x: str(x)[:30]
)
def test_against_refits(estimator, n_classes, limit):
    assert refit_error(estimator, *data(n_classes)) < limit


@pytest.mark.parametrize(
    ("estimator", "n_classes", "refitted"),
    [
        (lm.RidgeCV(), 0, lambda m: lm.Ridge(m.alpha_)),
        (lm.RidgeClassifierCV(), 3, lambda m: lm.RidgeClassifier(m.alpha_)),
        (
            lm.LassoCV(alphas=[0.06, 0.07], **TIGHT),
            0,
            lambda m: lm.Lasso(m.alpha_, **TIGHT),
        ),
        (
            lm.ElasticNetCV(alphas=[0.12], l1_ratio=[0.5, 0.7], **TIGHT),
            0,
            lambda m: lm.ElasticNet(m.alpha_, l1_ratio=m.l1_ratio_, **TIGHT),
        ),
        (
            lm.LogisticRegressionCV(Cs=[0.1, 0.3], **TIGHT),
            3,
            lambda m: logistic(C=np.ravel(m.C_)[0]),
        ),
    ],
)
def test_cv_variants_at_their_chosen_penalty(estimator, n_classes, refitted):
    assert refit_error(estimator, *data(n_classes), refitted) < 0.05


@pytest.mark.parametrize(
    "estimator", [logistic(), LinearSVC(**TIGHT), lm.RidgeClassifier(), SVC()], ids=str
)
def test_balanced_class_weights_give_a_zero_gradient(estimator):
    X, y, weights, _ = data(3)
    estimator = clone(estimator).set_params(class_weight="balanced")
    explainer = InfluenceExplainer(estimator).fit(X, y, weights * (1 + y))
    assert all(part.distance < 1e-3 * part.noise for part in explainer._engine._parts)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("alpha", [1e-3, 10])
def test_wide_ridge_is_exact(container, alpha):
    X, y, weights, queries = data(n=30, width=80)
    weights[3] = 0
    ridge = lm.Ridge(alpha).fit(X, y, weights)
    scores = InfluenceExplainer(ridge).fit(container(X), y, weights).transform(queries)
    real = [
        ridge.predict(queries) - without(ridge, X, y, weights, i).predict(queries)
        for i in range(30)
    ]
    assert_allclose(scores.T, real, atol=1e-8)


@pytest.mark.parametrize("estimator", [logistic(), LinearSVC(**TIGHT)], ids=str)
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("solver", ["exact", "cg", "lissa"])
def test_solvers_agree_on_wide_data(estimator, n_classes, solver):
    """Rows of weight zero make the problem tall, and change nothing else."""
    X, y, weights, queries = data(n_classes, n=25, width=40)
    model = clone(estimator).set_params(C=0.05).fit(X, y, weights)
    options = {
        "leverage": solver == "exact",
        "tol": 1e-9,
        "max_iter": 10**5,
        "damping": 0.1,
    }
    found = InfluenceExplainer(model, solver=solver, **options).fit(X, y, weights)
    primal = InfluenceExplainer(model, **options).fit(
        np.tile(X, (8, 1)), np.tile(y, 8), np.append(weights, np.full(175, 1e-30))
    )
    assert_allclose(
        found.transform(queries), primal.transform(queries)[:, :25], atol=1e-7
    )
    if solver == "exact":
        assert_allclose(
            found.mislabel_scores(), primal.mislabel_scores()[:25], atol=1e-7
        )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_leverage_beats_the_classic_formula_even_when_estimated(n_classes):
    rows = data(n_classes, n=100, width=30)
    exact, estimated, classic = (
        refit_error(logistic(C=0.1), *rows, **options)
        for options in ({}, {"solver": "cg"}, {"leverage": False})
    )
    assert estimated < min(1.5 * exact, 0.3 * classic)


@pytest.mark.parametrize("solver", ["cg", "lissa"])
def test_failure_to_converge_is_an_error(solver):
    with pytest.raises(RuntimeError, match="did not converge in 2 iterations"):
        InfluenceExplainer(logistic(), solver=solver, max_iter=2).fit(*blobs())


def test_huge_sparse_problem_forms_no_hessian():
    rng = np.random.default_rng(0)
    X = sparse.csr_array(
        (
            np.ones(120_000),
            (np.arange(120_000) // 3, rng.integers(100_000, size=120_000)),
        )
    )
    y = rng.normal(size=40_000)
    ridge = lm.Ridge(tol=1e-9)
    why = InfluenceExplainer(ridge).fit(X, y).explain(X[:1])
    row = (
        why.indices
        if why.scores[0, 0] > -why.opposing_scores[0, 0]
        else why.opposing_indices
    )[0, 0]
    assert row == 0
    with pytest.raises(ValueError, match=r"40000 x 40000 \(13 GB\).*cg"):
        InfluenceExplainer(ridge, solver="exact").fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "n_classes", "loss"),
    [
        (lm.Ridge(), 0, lambda m, X, y: np.square(m.predict(X) - y)[0]),
        (
            lm.PoissonRegressor(**TIGHT),
            0,
            lambda m, X, y: mean_tweedie_deviance(y, m.predict(X), power=1),
        ),
        (logistic(), 2, lambda m, X, y: log_loss(y, m.predict_proba(X), labels=[0, 1])),
        (
            logistic(),
            3,
            lambda m, X, y: log_loss(y, m.predict_proba(X), labels=[0, 1, 2]),
        ),
    ],
)
def test_loss_target(estimator, n_classes, loss):
    X, y, weights, _ = data(n_classes)
    explainer = InfluenceExplainer(estimator, target="loss").fit(X, y, weights)
    query, label = X[:1] + 0.5, y[:1]
    before = loss(explainer.estimator_, query, label)
    real = [
        loss(without(estimator, X, y, weights, i), query, label) - before
        for i in range(10)
    ]
    assert_allclose(
        explainer.transform(query, label)[0, :10], real, atol=0.05 * np.abs(real).max()
    )
    assert explainer.units_ == "change in loss"


def test_a_regressors_loss_needs_y():
    X, y, *_ = data()
    with pytest.raises(ValueError, match="needs the queries' y"):
        InfluenceExplainer(lm.Ridge(), target="loss").fit(X, y).explain(X)


@pytest.mark.parametrize("target", ["output", "loss"])
@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        (lm.Lasso(0.05), 0),
        (lm.GammaRegressor(), 0),
        (logistic(), 3),
        (LinearSVC(), 3),
        (SVC(), 3),
    ],
    ids=str,
)
def test_self_influence_is_the_diagonal(estimator, n_classes, target):
    X, y, *_ = data(n_classes)
    explainer = InfluenceExplainer(estimator, target=target).fit(X, y)
    assert_allclose(
        explainer.self_influence(), explainer.transform(X, y).diagonal(), atol=1e-7
    )


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [(lm.Lasso(0.06, **TIGHT), 0), (lm.RidgeClassifier(), 3)],
)
def test_parameter_influence(estimator, n_classes):
    X, y, weights, _ = data(n_classes)
    explainer = InfluenceExplainer(estimator).fit(X + 3, y, weights)

    def parameters(model):
        return np.column_stack([np.atleast_2d(model.coef_), model.intercept_])

    real = [
        parameters(explainer.estimator_)
        - parameters(without(estimator, X + 3, y, weights, i))
        for i in (4, 9)
    ]
    assert_allclose(explainer.parameter_influence([4, 9]), real, atol=1e-7)


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [
        (lm.Ridge(), 0),
        (lm.PoissonRegressor(solver="newton-cholesky", **TIGHT), 0),
        (logistic(), 3),
        (KernelRidge(kernel="rbf"), 0),
    ],
    ids=str,
)
def test_perturbation_influence(estimator, n_classes):
    X, y, _, queries = data(n_classes, n=60)
    X[:, 5] = 0  # a column that only the queries use
    explainer = InfluenceExplainer(estimator).fit(X, y)
    labels = explainer.estimator_.predict(queries)

    def moved(column, step):
        changed = X.copy()
        changed[7, column] += step
        return output(clone(estimator).fit(changed, y), queries, labels)

    real = np.transpose([moved(j, 1e-3) - moved(j, -1e-3) for j in range(6)]) / 2e-3
    assert_allclose(
        explainer.perturbation_influence(queries, [3, 7])[:, 1], real, atol=1e-5
    )


def test_mislabel_scores_are_leave_one_out_errors():
    X, y, weights, _ = data(n=40)
    real = [
        (without(lm.Ridge(), X, y, weights, i).predict(X[[i]])[0] - y[i]) ** 2
        for i in range(40)
    ]
    assert_allclose(
        InfluenceExplainer(lm.Ridge()).fit(X, y, weights).mislabel_scores(), real
    )


@pytest.mark.parametrize("estimator", [logistic(), LinearSVC(), SVC()], ids=str)
def test_mislabel_scores_find_flipped_labels(estimator):
    X, y = blobs(300)
    flipped = np.arange(300) < 30
    explainer = InfluenceExplainer(estimator).fit(X, (y + flipped) % 3)
    assert roc_auc_score(flipped, explainer.mislabel_scores()) > 0.93


def test_collinear_columns_and_large_offsets():
    X, y, _, queries = data()
    expected = InfluenceExplainer(lm.LinearRegression()).fit(X, y).transform(queries)
    X, queries = (np.hstack([a, a[:, :2]]) + 1e6 for a in (X, queries))
    found = InfluenceExplainer(lm.LinearRegression()).fit(X, y).transform(queries)
    assert_allclose(found, expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Maximum number", "ignore:.*not at the optimum")
def test_early_stopping_rows_get_no_influence():
    X, y, _, queries = data(2)
    model = lm.SGDClassifier(
        "log_loss", early_stopping=True, max_iter=3, random_state=0
    )
    explainer = InfluenceExplainer(model).fit(X, y)
    idle = ~explainer.transform(queries).any(axis=0)
    assert idle.sum() == 20
    X[idle] = 0
    assert_allclose(model.fit(X, y).coef_, explainer.estimator_.coef_)


def test_warns_once_of_other_rows_or_no_convergence():
    X, y, weights, _ = data(3)
    for model in (
        logistic().fit(X[:100], y[:100]),
        logistic(tol=0.1).fit(X, y),
        logistic().fit(X, y, weights**4),
    ):
        with pytest.warns(UserWarning, match="not converged.*sample_weight") as caught:
            InfluenceExplainer(model).fit(X, y)
        assert len(caught) == 1


def test_sample_weight_reaches_the_end_of_a_pipeline():
    X, y, weights, queries = data()
    pipeline = make_pipeline(StandardScaler(), lm.Ridge())
    found = InfluenceExplainer(pipeline).fit(X, y, weights).estimator_
    assert_allclose(
        found.predict(queries),
        pipeline.fit(X, y, ridge__sample_weight=weights).predict(queries),
    )


def test_refusals():
    with pytest.raises(
        ValueError, match=r"not support KNeighborsClassifier. KSDExplainer"
    ):
        InfluenceExplainer(KNeighborsClassifier()).fit(*blobs())
    with pytest.raises(ValueError, match="fit every row exactly"):
        InfluenceExplainer(lm.LinearRegression()).fit(*data(n=20, width=40)[:2])
    with pytest.raises(ValueError, match="needs a linear model"):
        InfluenceExplainer(SVC()).fit(*blobs()).parameter_influence()


def test_damping_can_be_tuned_with_cached_refits(tmp_path):
    X, y, *_ = data(2, n=150, width=30)
    explainer = InfluenceExplainer(
        logistic(C=10, tol=1e-6), n_subsets=20, memory=str(tmp_path)
    )
    search = GridSearchCV(explainer, {"damping": np.logspace(-4, 4, 9)}, cv=2).fit(X, y)
    assert 1e-4 < search.best_params_["damping"] < 1e4
    assert search.best_score_ > 0.5
    assert len(list(tmp_path.rglob("output.pkl"))) == 2


def test_a_lasso_with_no_active_weight():
    X, y, *_ = data()
    explainer = InfluenceExplainer(lm.Lasso(100, fit_intercept=False))
    assert_allclose(explainer.fit_transform(X, y), 0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*not at the optimum")
def test_a_hinge_with_no_row_on_its_margin_keeps_its_scale():
    X, y = blobs(200)
    model = lm.SGDClassifier(random_state=0).fit(10 * X, y)
    scores = InfluenceExplainer(model).fit(10 * X, y).transform(10 * X)
    assert np.abs(scores).max() < 100 * np.abs(model.decision_function(10 * X)).max()


@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_a_tube_loss_is_refitted_in_any_units(unit):
    X, y, _, queries = data()
    svr = LinearSVR(
        C=unit,
        epsilon=unit / 10,
        fit_intercept=False,
        tol=1e-7,
        max_iter=10**6,
        random_state=0,
    )
    assert refits.refit_error(svr, X, unit * y, queries) < 0.05


def test_a_hinge_with_rare_large_features_and_with_wide_rows():
    X, y, _, queries = data(2, n=1500, width=20)
    X[:, 3:] = np.where(np.abs(X[:, 3:]) > 2.3, X[:, 3:] ** 3, 0)
    svc = LinearSVC(loss="hinge", C=0.1, tol=1e-6, max_iter=10**6, random_state=0)
    assert refits.refit_error(svc, X, y, queries) < 0.04
    assert refits.refit_error(svc, *refits.table(2, n=100, width=200)) < 0.01


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "estimator",
    [
        MultinomialNB(),
        MultinomialNB(alpha=np.linspace(0.01, 2, 6), fit_prior=False),
        MultinomialNB(class_prior=[0.2, 0.3, 0.5]),
        ComplementNB(alpha=0.1),
        ComplementNB(norm=True),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_naive_bayes_is_exact(estimator, container):
    X, y, weights, queries = data(3, n=60)
    X, queries = (container(np.floor(np.exp(A))) for A in (X, queries))
    assert refits.refit_error(estimator, X, y, queries, weights) < 1e-9
    explainer = InfluenceExplainer(estimator).fit(X, y, weights)
    assert_allclose(explainer.self_influence(), explainer.transform(X, y).diagonal())
    for rows in (X, np.roll(y, 1), weights), (X, y), (X[:50], y[:50], weights[:50]):
        with pytest.warns(UserWarning, match="counts of .* are not of these rows"):
            InfluenceExplainer(explainer.estimator_).fit(*rows)


@pytest.mark.parametrize(
    ("n_classes", "width", "solver"),
    [(100, 110, "auto"), (65, 160, "auto"), (80, 30, "cg")],
)
def test_many_classes(n_classes, width, solver):
    rng = np.random.default_rng(0)
    y = np.arange(n_classes * 5 + 3) % n_classes
    X = rng.normal(size=(n_classes, width))[y] + rng.normal(size=(len(y), width))
    X, y, queries = X[3:], y[3:], X[:3]
    model = logistic(C=0.1, tol=1e-8)
    explainer = InfluenceExplainer(model, solver=solver).fit(X, y)
    refit = partial(without, model, X, y, np.ones(len(y)))
    assert refits.relative_error(explainer, queries, refit, n_rows=4) < 0.15


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_exact_forms_of_a_softmax_agree(fit_intercept):
    X, y, weights, queries = data(12, n=80, width=20)
    model = logistic(fit_intercept=fit_intercept).fit(X, y, weights)
    blockwise = InfluenceExplainer(model).fit(X, y, weights)
    primal = InfluenceExplainer(model).fit(
        np.tile(X, (4, 1)), np.tile(y, 4), np.append(weights, np.full(240, 1e-30))
    )
    assert len({type(e._engine._parts[0].inverse) for e in (blockwise, primal)}) == 2
    expected = primal.transform(queries)[:, :80]
    assert_allclose(blockwise.transform(queries), expected, atol=1e-7)


@pytest.mark.parametrize("solver", ["exact", "cg"])
@pytest.mark.parametrize("n_dropped", [0, 1])
@pytest.mark.parametrize(
    "estimator",
    [
        lm.LinearRegression(),
        lm.LinearRegression(fit_intercept=False),
        lm.Ridge(1e-9),
        lm.Lasso(0.01, **TIGHT),
        lm.PoissonRegressor(alpha=0, **TIGHT),
    ],
    ids=str,
)
def test_a_row_alone_in_its_category(estimator, n_dropped, solver):
    X, y, *_ = data(n=201, width=3)
    category = np.append(np.arange(200) % 4, 4)
    X, y = np.hstack([X, np.eye(5)[category, n_dropped:]]), y + category
    y[-1] += 50
    unseen = np.where(np.arange(X.shape[1]) < 3, X[0], 0)
    queries = np.vstack([X[-3:], unseen])
    assert refits.refit_error(estimator, X, y, queries, solver=solver) < 0.01
    explainer = InfluenceExplainer(estimator, solver=solver).fit(X, y)
    assert explainer.transform(X[-1:])[0, -1] > 45
    assert explainer.mislabel_scores().argmax() == 200


def test_a_gross_outlier_is_not_taken_for_a_row_alone():
    X, y, _, queries = data()
    X[3, 0] = 1e7
    assert refits.refit_error(lm.LinearRegression(), X, y, queries) < 1e-5


@pytest.mark.parametrize(
    "estimator",
    [
        lm.Ridge(),
        lm.LinearRegression(),
        lm.Lasso(0.5),
        lm.PoissonRegressor(),
        lm.HuberRegressor(max_iter=1000),
        LinearSVR(C=10, max_iter=10**5, random_state=0),
        SVR(C=50),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_most_of_the_training_rows_are_not_taken_for_them(estimator):
    X, y = load_diabetes(return_X_y=True)
    model = clone(estimator).fit(X[:400], y[:400])
    InfluenceExplainer(model).fit(X[:400], y[:400])
    for n in 320, 442:
        with pytest.warns(UserWarning, match="not those it was trained on"):
            InfluenceExplainer(model).fit(X[:n], y[:n])


def test_a_row_alone_under_a_solver_that_stops_early_or_a_tube():
    X, y, *_ = data(n=201, width=3)
    category = np.append(np.arange(200) % 4, 4)
    X, y = np.hstack([X, np.eye(5)[category]]), 10 * y + category
    y[-1] += 50
    for estimator in lm.HuberRegressor(), SVR(kernel="linear", C=100):
        assert refits.refit_error(estimator, X, y, X[-3:]) < 0.07
