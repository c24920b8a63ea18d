"""Let loaders that release 0.2.0 pickled find their classes under the names that they had."""

import sys

from ..making import work
from . import history, position

_PACKAGE = __name__.rsplit(".", 2)[0]
for _old, _module in {"history": history, "state": position, "work": work}.items():
    sys.modules[f"{_PACKAGE}.{_old}"] = _module
