"""Each integration reaches into its trainer, so it runs only on the releases that it was tested with."""

import os
import re
from importlib import metadata

from rollyard.errors import SetupError, require

OVERRIDE = "ROLLYARD_ANY_VERSION"


def check_release(package: str, oldest: str, below: str) -> None:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:3]]

    found = getattr(require(package, f"The {package} integration"), "__version__", None) or metadata.version(package)
    if not (numbers(oldest) <= numbers(found) < numbers(below) or os.environ.get(OVERRIDE)):
        raise SetupError(
            f"rollyard supports {package} from {oldest} and below {below}, and this is {found}: "
            f"install {package}=={oldest}, or set {OVERRIDE}=1 to try it all the same"
        )
