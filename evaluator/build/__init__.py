"""The build cache, and fast builds of `load_inline` extensions."""

from importlib.util import find_spec

from evaluator.errors import NOT_LINUX, MachineError

if find_spec("fcntl") is None:  # on Windows, this package is the first that fails to import
    raise MachineError(NOT_LINUX)
