"""Names for the kinds of data that pass through skxai."""

from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: A 2-D NumPy array or a SciPy sparse matrix.
Matrix: TypeAlias = Any
#: Data as the user holds it: an array, frame, list, tensor, dict or Dataset.
Rows: TypeAlias = Any
#: A scikit-learn estimator or a skorch net.
Estimator: TypeAlias = Any
#: `numpy.matmul`, or the same product on another library's threads.
Matmul: TypeAlias = Callable[[Array, Array], Array]
#: A NumPy array, or a torch tensor on the device of its net.
DeviceArray: TypeAlias = Any
