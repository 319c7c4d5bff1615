"""Stand-ins for the GPU packages that SGLang imports, and does not use, for a text model on a CPU."""

import sys
import types
from importlib.machinery import ModuleSpec

ABSENT = ("torchvision", "sgl_kernel")


class Absent(type):
    """Any name can be taken from it; to call a kernel is an error."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        if cls.__name__.startswith("torchvision"):
            return  # the image code asks about its options while it is imported
        raise NotImplementedError(f"{cls.__name__} is not installed")


class Module(types.ModuleType):
    __version__ = "0.28.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}", (), {})


class Finder:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ABSENT else None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        pass


def install():
    sys.meta_path.append(Finder())
