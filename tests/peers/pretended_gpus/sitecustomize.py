"""vLLM's CPU build refuses its Ray executor, as it names no resource of Ray's. With this on the path, it asks for
GPUs, which Ray can pretend to have. The rest of that executor is unchanged."""

import sys
from importlib.machinery import PathFinder


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "vllm.platforms.cpu":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_change(module):
            load(module)
            module.CpuPlatform.ray_device_key = "GPU"

        spec.loader.exec_module = load_and_change
        return spec


sys.meta_path.insert(0, Finder)
