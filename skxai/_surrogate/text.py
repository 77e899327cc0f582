"""LIME for text."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._models.copying import is_function
from .._results import TextExplanation
from .._utils.blocks import check_fits, runs
from .._utils.parallel import map_blocks
from .._utils.rows import n_rows, not_empty, take
from .._utils.sklearn_private import get_output_config
from .._utils.texts import texts_in, with_texts
from .._utils.typing import Array, Estimator, Rows
from .._utils.words import Words, find_spans, words_at
from ..metrics._deletion import text_gaps
from .base import CLASS_NAMES, SurrogateExplainer, finite_log_odds
from .passages import WordEffects, count_read
from .weighting import uncertainty_weights, weights_at

# The most characters of one text's samples that are held at a time.
_CHARACTERS_HELD = 2**22
_TEXTS_PER_BLOCK = 1000


class LimeTextExplainer(SurrogateExplainer):
    """Find the words of a text that a prediction rests on.

    Words are removed in many combinations, and a weighted linear model of the outputs
    gives each one's effect (Ribeiro, Singh and Guestrin 2016). Each occurrence of a
    word has its own. For a linear model on word counts, these are its weights.

    A long text is examined by sentences, and the strongest of them word by word. Words
    beyond the point where a model truncates get 0.

    Parameters
    ----------
    estimator : Pipeline, wrapped transformers pipeline or callable
        The model, which takes raw texts. A callable maps a batch to shape (n,), a
        regression, or to (n, classes).
    tokenizer : str, pattern, callable or transformers tokenizer, optional
        What counts as a word: a regular expression that matches one, or a function
        from a text to its words, in order. By default a run of letters and digits in
        any script, an emoji, or one character of a script without spaces.
    replacement : str or callable, default=""
        What a removed word becomes, such as ``"[MASK]"``, or a function from a word to
        that. Punctuation and spacing are kept.
    kernel_width : float or "auto", default="auto"
        A sample's weight is exp(-D² / kernel_width²), where D is 1 minus the root of
        the share of words kept. ``"auto"`` follows each text's median D, and for
        log-odds also favours samples on which the model is unsure. The ``lime``
        package's width of 25 is 0.354 here.
    n_samples : int or "auto", default="auto"
        The most samples of each text. ``"auto"`` is 512, or about twice the number of
        words if that is more, and 2,048 beyond 500 words. Where every subset of the
        words fits, each is tried once.
    output : {"log_odds", "probability"}, default="log_odds"
        What to explain of a classifier. Effects add up better in log-odds.
    text_column : str or int, optional
        Where `X` is a table or a list of dicts, the column that holds the texts. The
        other columns are held fixed.
    class_names : sequence or dict, optional
        Names for a callable's columns, or for a model's classes 0, 1 and so on.
    output_index : int, optional
        Which output or label to explain, of a model with several. With it, the
        columns of a callable are outputs, and not classes.
    memory : str or joblib.Memory, optional
        Where to cache the model's outputs, so that a search over `kernel_width` makes
        each sample once.
    batch_size : int, optional
        Samples for each model call. By default, as many as make about 4,000 characters
        for a net on a CPU, 65,000 for a callable or on a GPU, and else a million.
    n_jobs : int, optional
        Workers, over texts. They are processes, since a tokenizer holds Python's lock.
    random_state : int, RandomState or None, default=0
        Seeds the masks.
    verbose : int, default=0
        Whether to show progress.

    Attributes
    ----------
    estimator_ : estimator or callable
        The model that is explained.
    vocabulary_ : dict
        For each word seen in `fit`, as it was written, its column in `transform`.
    X_train_ : array-like
        The first two texts given to `fit`, which show the model's input form.

    Examples
    --------
    >>> from skxai import LimeTextExplainer
    >>> def cheer(texts):
    ...     return [2 * text.count("good") - text.count("slow") for text in texts]
    >>> reviews = ["A good film, if slow."]
    >>> why = LimeTextExplainer(cheer).fit(reviews).explain(reviews)
    >>> why.to_frame()[["token", "attribution"]].head(2)
      token  attribution
    0  good          2.0
    1  slow         -1.0
    """

    _parameter_constraints = SurrogateExplainer._parameter_constraints | {
        "tokenizer": [str, re.Pattern, callable, None],
        "replacement": [str, callable],
        "text_column": [str, Integral, None],
        "class_names": CLASS_NAMES,
    }

    def __init__(
        self,
        estimator: Estimator,
        *,
        tokenizer: Any = None,
        replacement: str | Callable[[str], str] = "",
        kernel_width: float | str = "auto",
        n_samples: int | str = "auto",
        output: str = "log_odds",
        text_column: str | int | None = None,
        class_names: Sequence[Any] | Mapping[int, Any] | None = None,
        output_index: int | None = None,
        memory: Any = None,
        batch_size: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.tokenizer = tokenizer
        self.replacement = replacement
        self.kernel_width = kernel_width
        self.n_samples = n_samples
        self.output = output
        self.text_column = text_column
        self.class_names = class_names
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def _check_rows(self, X: Rows) -> None:
        texts_in(not_empty(X), self.text_column)

    def _keep_rows(self, X: Rows) -> None:
        def words_in(texts: list[str]) -> set[str]:
            found = (words_at(text, find_spans(text, self.tokenizer)) for text in texts)
            return set(chain.from_iterable(found))

        words: set[str] = set()
        for block in map_blocks(
            words_in,
            texts_in(X, self.text_column),
            size=_TEXTS_PER_BLOCK,
            progress="words" if self.verbose else None,
        ):
            words |= block
        self.vocabulary_ = {word: i for i, word in enumerate(sorted(words))}
        super()._keep_rows(deepcopy(take(X, slice(2))))

    def _fit(self, X: Rows) -> None:
        self._n_features_out = len(self.vocabulary_)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the words that name the columns of `transform`.

        Parameters
        ----------
        input_features : ignored

        Returns
        -------
        ndarray of str objects
        """
        check_is_fitted(self)
        return np.array(list(self.vocabulary_), object)

    def explain(self, X: Rows, y: Rows = None) -> TextExplanation:
        """Attribute each prediction to the words of its text.

        Parameters
        ----------
        X : list, array or Series of str, or a table
            The texts, in the form of those given to `fit`.
        y : label or array-like of shape (n_texts,), optional
            The class to explain for each text. By default, the predicted one.

        Returns
        -------
        TextExplanation
        """
        X = self._check_queries(X)
        texts = texts_in(X, self.text_column)
        size = self._texts_per_call(max(map(len, texts)))
        targets = self._targets(X, self._one_column(y), size)
        # Processes take a second to start, and a net uses every core as it is.
        is_worth_it = self._preferred_workers(n_rows(X) > 1) is not None
        found = list(
            map_blocks(
                partial(self._explain_text, alone=len(texts) == 1),
                X,
                targets,
                size=1,
                n_jobs=self.n_jobs,
                prefer="processes" if is_worth_it else None,
                progress="texts" if self.verbose and len(texts) > 1 else None,
            )
        )
        fields: dict[str, Any] = {key: [one[key] for one in found] for key in found[0]}
        for name in "intercept", "r2", "effective_sample_size":
            fields[name] = np.array(fields[name])
        fields |= self._described(X, targets)
        return TextExplanation(texts=texts, _text_column=self.text_column, **fields)

    def transform(self, X: Rows, y: Rows = None) -> Any:
        """Return each word's attribution, summed over its occurrences in a text.

        Words that `fit` did not see have no column. `explain` reports them too.

        Parameters
        ----------
        X : list, array or Series of str, or a table
            The texts, in the form of those given to `fit`.
        y : label or array-like of shape (n_texts,), optional
            The class to explain for each text. By default, the predicted one.

        Returns
        -------
        sparse array of shape (n_texts, n_words)
            It is a dense frame if `set_output` asks for one.
        """
        X = self._check_queries(X)
        shape = n_rows(X), self._n_features_out
        if is_frame := get_output_config("transform", self)["dense"] != "default":
            check_fits("The frame", shape, 'Use set_output(transform="default").')
        why = self.explain(X, y)
        words = chain.from_iterable(why.tokens)
        columns = np.array([self.vocabulary_.get(word, -1) for word in words], np.int32)
        rows = np.arange(len(why), dtype=np.int32).repeat([*map(len, why.tokens)])
        known, values = columns >= 0, np.concatenate(why.attribution)
        found = sparse.csr_array((values[known], (rows[known], columns[known])), shape)
        return found.toarray() if is_frame else found

    def score(self, X: Rows, y: Rows = None) -> float:
        """Return the `skxai.metrics.deletion_gap` of the predicted classes.

        Parameters
        ----------
        X : list, array or Series of str, or a table
            The texts, in the form of those given to `fit`.
        y : ignored

        Returns
        -------
        float
        """
        why = self.explain(X)
        targets = self._model.encode(why.labels)
        return float(text_gaps(self._model, why.queries, why, targets).mean())

    def _texts_per_call(self, n_characters: int) -> int:
        # A net's activations dwarf its text, and a function may hide a net.
        cost = 64 if is_function(self.estimator_) else 4
        cost = 1024 if self._model.has_own_threads else cost
        return self.batch_size or self._model.rows_per_call(cost * (n_characters + 1))

    def _explain_text(self, row: Rows, target: Array, *, alone: bool) -> dict[str, Any]:
        """Explain a block of one row."""
        (text,) = texts_in(row, self.text_column)
        spans = find_spans(text, self.tokenizer)
        words = Words.of(text, spans, self.replacement)
        call = partial(self._call_model, row=row, target=target)
        read = words.head(count_read(words, call))
        longest = max(len(read.text()), sum(map(len, read.stand_ins + read.gaps)), 1)

        def ask(write: Callable[[Array], list[str]], masks: Array) -> Array:
            outputs = [
                call(write(masks[run]), shows_progress=alone and self.verbose > 0)
                for run in runs(len(masks), _CHARACTERS_HELD // longest)
            ]
            return finite_log_odds(np.concatenate(outputs))

        effects = WordEffects(read, ask, self._weigh, self._seed)
        fit = effects.fit(None if isinstance(self.n_samples, str) else self.n_samples)
        by_word = {
            "attribution": effects.attribution,
            "std_error": effects.std_error,
            "passage_length": effects.lengths.repeat(effects.lengths),
        }
        unread = np.zeros(len(words) - len(read), np.intp)
        return {name: np.append(x, unread) for name, x in by_word.items()} | {
            "tokens": np.array(words.words, object),
            "spans": spans,
            "intercept": fit.intercept[0],
            "r2": fit.r2[0],
            "effective_sample_size": effects.effective_sample_size,
        }

    def _weigh(self, distances: Array, outputs: Array) -> Array:
        weights = weights_at(distances, self.kernel_width)
        if self.kernel_width == "auto" and self._units.endswith("log-odds"):
            return weights * uncertainty_weights(outputs)
        return weights

    def _call_model(
        self, texts: list[str], row: Rows, target: Array, shows_progress: bool = False
    ) -> Array:
        """Return the output for each text in place of the row's, asking each once."""
        # Texts of like length share a batch, so that a net pads them little.
        distinct = sorted(dict.fromkeys(texts), key=len)

        def call(batch: list[str]) -> Array:
            rows = with_texts(row, batch, self.text_column)
            return self._outputs(rows, target[:, None])[:, 0]

        def call_on_all() -> Array:
            outputs = map_blocks(
                call,
                distinct,
                size=self._texts_per_call(len(distinct[len(distinct) // 2])),
                progress="samples" if shows_progress else None,
            )
            return np.concatenate(list(outputs))

        outputs = self._cached(call_on_all, distinct, row, target, self.output)
        by_text = dict(zip(distinct, outputs.tolist(), strict=True))
        return np.array([by_text[text] for text in texts])
