"""Opens a device by its name."""

from evaluator.device.base import Device, keep_freed_memory


def open_device(name: str) -> Device:
    if name == "cpu":
        keep_freed_memory()
        return Device()
    from evaluator.device.gpu import Gpu

    return Gpu(name)
