"""Score rows with tree-influence's BoostIn, under the interpreter that can run it.

Its wheels stop at Python 3.10 and it reads trees of scikit-learn before 1.1, so
`influence.py` runs this file with the Python named by TREE_INFLUENCE_PYTHON.
"""

import sys
import time
from unittest.mock import MagicMock

import numpy as np
from sklearn.ensemble import GradientBoostingClassifier

if __name__ == "__main__":
    # Another of its explainers needs torch.
    sys.modules["tree_influence.explainers.trex"] = MagicMock()
    from tree_influence.explainers import BoostIn

    given = np.load(sys.argv[1])
    model = GradientBoostingClassifier(random_state=0).fit(given["X"], given["y"])
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        explainer = BoostIn().fit(model, given["X"], given["y"])
        scores = explainer.get_local_influence(given["queries"], given["labels"])
        seconds.append(time.perf_counter() - start)
    np.savez(sys.argv[1], scores=scores.T, seconds=min(seconds))
