"""The version check of the trainer integrations, which use internals and so run only on tested releases."""

import os
from importlib import metadata

from rollyard.engines.wire import parse_release
from rollyard.errors import SetupError, require

OVERRIDE = "ROLLYARD_ANY_VERSION"


def check_release(package: str, oldest: str, below: str) -> None:
    found = getattr(require(package, f"The {package} integration"), "__version__", None) or metadata.version(package)
    if not (parse_release(oldest) <= parse_release(found) < parse_release(below) or os.environ.get(OVERRIDE)):
        raise SetupError(
            f"rollyard supports {package} from {oldest} and below {below}, and this is {found}: "
            f"install {package}=={oldest}, or set {OVERRIDE}=1 to try it all the same"
        )
