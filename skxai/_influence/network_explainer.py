"""What influence and TracIn share for networks: their terms, and their index."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._models import Model
from .._models.layers import LayerChoice, Network
from .._models.training import Training
from .._utils.parallel import map_blocks
from .._utils.rows import n_rows, take
from .._utils.sklearn_private import StrOptions
from .._utils.typing import Array, Rows
from .base import RetrainingExplainer
from .curvature import Curvature, GaussNewton, Kronecker
from .engine import RANKING_ONLY, Engine
from .gradients import TrainingGradients
from .index import Index
from .iterative import SolverOptions
from .networks import NetworkEngine, described
from .terms import Term

_AUTO_EXACT_PARAMETERS = 2000
# With fewer rows, a shortlist would be a large share of them.
_MIN_INDEXED_ROWS = 512
_INDEX_BLOCK_ROWS, _MIN_SORTED = 256, 128


class NetworkExplainer(RetrainingExplainer):
    """An explainer whose engine, for a network, sums terms and may have an index."""

    _parameter_constraints = RetrainingExplainer._parameter_constraints | {
        "index": ["boolean", StrOptions({"auto"})],
        "layers": [str, list, tuple, None],
        "target": [StrOptions({"output", "loss"})],
    }
    _added_in_format = {2: {"index": False}}
    index: bool | str
    layers: LayerChoice

    def _network_engine(
        self,
        model: Model,
        training: Training,
        target: str,
        nets: Sequence[tuple[Model, Training, float]],
        options: SolverOptions | None = None,
    ) -> NetworkEngine:
        """Sum weighted `nets`, under a curvature if there are `options` for one."""
        saved, terms = vars(self).get("_precomputed", {}), []
        for i, (net, own, weight) in enumerate(nets):
            network = self._network(net, own, self.layers)
            if saved.get("layers") != described(network):
                saved = {}  # as another release of the net's library may build it
            gradients = TrainingGradients.of(network, own, self.verbose)
            whiteners = saved["whiteners"][i] if saved.get("whiteners") else None
            curvature = _curvature(gradients, options, whiteners)
            terms.append(Term(gradients, curvature, weight, target == "loss"))
        engine = NetworkEngine(model, training, terms, "gradient dot product")
        if options is not None:
            _name_units(engine, model, target)
        if saved:
            engine.index = Index(terms, self._seed, saved["index"])
        elif self._wants_index(model, training, terms[0], options):
            engine.index = Index(terms, self._seed, self._map_index)
        return engine

    def _wants_index(
        self,
        model: Model,
        training: Training,
        term: Term,
        options: SolverOptions | None,
    ) -> bool:
        is_iterative = options is not None and options.solver in ("cg", "lissa")
        # A wrapper's scores, and a resampled row's, are no single dot product.
        is_possible = (
            model is self._model and training.sources is None and not is_iterative
        )
        if self.index == "auto":
            is_large = len(training.targets) >= _MIN_INDEXED_ROWS
            # A pass over sparse rows costs less than reading their sketches would.
            is_cheap = term.training.is_held or (
                sparse.issparse(training.inputs)
                and max(term.training.network.positions) == 1
            )
            return is_possible and is_large and not is_cheap
        if self.index and not is_possible:
            raise ValueError(
                "index=True needs a net outside any wrapper or sampler, and a solver "
                'other than "cg" or "lissa". Use index="auto".'
            )
        return bool(self.index)

    def _map_index(self, encode: Callable[[Array], Any], rows: Array) -> Iterable[Any]:
        return map_blocks(
            encode,
            rows,
            size=_INDEX_BLOCK_ROWS,
            n_jobs=self.n_jobs,
            prefer="threads",
            progress="index" if self.verbose else None,
        )

    @property
    def _indexed(self) -> NetworkEngine | None:
        engine: Engine | None = vars(self).get("_engine")
        return engine if isinstance(engine, NetworkEngine) and engine.index else None

    def _rank(self, inputs: Rows, targets: Array | None) -> dict[str, Array]:
        if (engine := self._indexed) is None:
            return super()._rank(inputs, targets)
        self._check_targets(targets)
        size = engine.shortlist_size  # `batch_size` is the net's alone
        order = np.arange(n_rows(inputs))
        if len(order) > _MIN_SORTED:  # those of a class shortlist the same rows
            targets = self._model.predict(inputs) if targets is None else targets
            order = np.argsort(targets, kind="stable")
        blocks = map_blocks(
            partial(self._top_rows, inputs, targets),
            order,
            size=size,
            n_jobs=self.n_jobs,
            prefer=None,
            progress="explain" if self.verbose else None,
        )
        fields = self._joined(list(blocks))
        return {name: values[np.argsort(order)] for name, values in fields.items()}

    def _top_rows(
        self, inputs: Rows, targets: Array | None, rows: Array
    ) -> dict[str, Array]:
        assert self._indexed is not None
        k = min(self.top_k, self._n_features_out)
        own = None if targets is None else targets[rows]
        return self._indexed.top_rows(take(inputs, rows), own, k)

    def _dump(self) -> dict[str, Any]:
        state = super()._dump()
        if self.__sklearn_is_fitted__() and self._indexed is not None:
            state["_precomputed"] = self._indexed.precomputed()
        return state

    def _rebuild(self) -> None:
        super()._rebuild()
        self.__dict__.pop("_precomputed", None)


def _curvature(
    gradients: TrainingGradients, options: SolverOptions | None, whiteners: Any
) -> Curvature:
    network: Network = gradients.network
    if options is None:
        return Curvature(network)
    is_large = sum(a * d for a, d in network.shapes) > _AUTO_EXACT_PARAMETERS
    if options.solver == "kfac" or (options.solver == "auto" and is_large):
        saved = [(network.asarray(a), network.asarray(d)) for a, d in whiteners or ()]
        return Kronecker(gradients, options.damping, saved)
    return GaussNewton(gradients, options)


def _name_units(engine: NetworkEngine, model: Model, target: str) -> None:
    output = "log-odds" if model.is_classifier else "prediction"
    quantity = "loss" if target == "loss" else output
    if isinstance(engine.terms[0].curvature, Kronecker):
        measure, caveat = "influence on the", RANKING_ONLY
    else:
        measure, caveat = "change in", "under damping"
    engine.units, engine.caveats = f"{measure} {quantity}, {caveat}", (caveat,)
