"""Array type names shared by the whole package."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Film = NDArray[np.uint8]  # rows x columns, bone bright
