"""Size limits, far above real use. docs/sandbox.md lists them."""

MIB = 2**20
GIB = 2**30

REPLY_BYTES = 8 * MIB
SOURCE_BYTES = 1 * MIB
NEIGHBOUR_BYTES = MIB // 4  # of the modules that a problem imports from its folder
LOG_BYTES = 16 * MIB
MESSAGE_BYTES = 16 * MIB
FILE_BYTES = 4 * GIB
PROCESSES = 128
REASON_CHARACTERS = 4000
