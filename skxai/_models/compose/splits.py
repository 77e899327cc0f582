"""The splits that a wrapper made of its training rows."""

from copy import deepcopy
from typing import Any

from ..._utils.cache import key_of
from ..._utils.randomness import kept_random_state
from ..._utils.typing import Array
from ..training import NotReplayableError, Training


def replay_splits(
    splitter: Any, training: Training, owner: str
) -> list[tuple[Array, Array]]:
    """Split the rows again, unless the result would not be the same."""
    splitter = deepcopy(splitter)
    try:
        with kept_random_state():
            first, second = (
                list(splitter.split(training.inputs, training.labels)) for _ in range(2)
            )
    except ValueError as error:
        raise NotReplayableError(
            f"The splits of {owner} cannot be replayed: {error} Give it the list of "
            "splits as cv."
        ) from error
    if key_of(first) != key_of(second):
        raise NotReplayableError(
            f"{owner} split its rows at random with no integer seed, so it cannot be "
            "replayed. Give the split a random_state and train again, or pass the "
            "unfitted model, clone(model), which fit trains on record."
        )
    return first
