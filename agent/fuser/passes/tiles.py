"""The tiles that each kind of Triton kernel is tuned over. The first of a list is used where there is no tuning."""

import math
from typing import NamedTuple

from agent.fuser.ir.geometry import Domain, power_of_two
from agent.fuser.ir.schedule import Config, ConvKernel


class _Tile(NamedTuple):
    rows: int
    pixels: int
    warps: int
    stages: int  # with 1, loads go through L1, where neighbouring taps of a few channels find each other
    pixels_first: bool = False  # as the left operand, which keeps a pixel's channels within a warp
    half_depth: bool = False


_MANY_ROWS = [
    *(_Tile(128, 128, 8, 3), _Tile(128, 128, 4, 3), _Tile(128, 256, 8, 3), _Tile(128, 64, 4, 3), _Tile(64, 128, 4, 3)),
    *(_Tile(128, 128, 8, 3, pixels_first=True), _Tile(128, 64, 4, 3, pixels_first=True, half_depth=True)),
]
_WARP_GROUP_OF_ROWS = [
    *(_Tile(64, 128, 4, 3), _Tile(64, 256, 4, 3, half_depth=True), _Tile(64, 128, 4, 3, pixels_first=True)),
    *(_Tile(64, 128, 4, 2), _Tile(64, 128, 4, 1)),
]
_FEW_ROWS = [
    *(_Tile(32, 128, 4, 3, pixels_first=True), _Tile(32, 128, 4, 1, pixels_first=True), _Tile(32, 128, 4, 2)),
    *(_Tile(32, 64, 1, 1, half_depth=True), _Tile(32, 256, 4, 1, half_depth=True)),
]
_FEW_INPUT_CHANNELS = [
    *(_Tile(128, 128, 4, 1), _Tile(128, 128, 4, 1, pixels_first=True), _Tile(128, 64, 4, 1, pixels_first=True)),
    *(_Tile(64, 256, 4, 1), _Tile(64, 256, 4, 1, pixels_first=True), _Tile(64, 32, 1, 1, half_depth=True)),
]


def conv_tiles(kernel: ConvKernel) -> list[Config]:
    folded, columns, depth = kernel.folded, kernel.columns, kernel.depth
    whole = max(16 // folded, 8, power_of_two(kernel.channels))
    tiles = _MANY_ROWS if whole * folded >= 128 else _WARP_GROUP_OF_ROWS if whole * folded == 64 else _FEW_ROWS
    step = next((step for step in (64, 32) if -depth % step <= 0.15 * depth), 16)
    configs: list[Config] = []
    if kernel.pack.padded_channels <= 16:
        tiles = tiles + _FEW_INPUT_CHANNELS
    for tile in tiles:
        taken = whole if kernel.gemm.reduces_channels else min(whole, tile.rows // folded)
        pixels = min(tile.pixels, tile.pixels * tile.rows // (taken * folded), power_of_two(columns))
        block_k = max(16, step // 2 if tile.half_depth else step)
        sizes = {"BLOCK_M": taken, "BLOCK_N": max(32, pixels) * folded, "BLOCK_K": block_k}
        configs.append(
            sizes | {"PIXELS_FIRST": int(tile.pixels_first), "num_warps": tile.warps, "num_stages": tile.stages}
        )
    return _distinct(configs)


def pack_tiles(channels: int) -> list[Config]:
    return [{"BLOCK_M": values // channels, "num_warps": warps} for values, warps in [(4096, 4), (8192, 8)]]


def row_tiles(domain: Domain, loops: bool) -> list[Config]:
    side_by_side = min(32, power_of_two(domain.lanes))
    configs: list[Config] = []
    for values, warps in [(1024, 4), (1024, 8), (2048, 4), (8192, 8)]:
        if loops:
            columns, rows = values // side_by_side, side_by_side
        elif domain.reduces:
            columns = power_of_two(domain.width)
            rows = max(values // columns, min(16, side_by_side))
        else:  # the widest block that does not leave much of a row's last one empty
            widths = (values >> halvings for halvings in range(values.bit_length()))
            columns = next(width for width in widths if -domain.width % width <= domain.width / 8)
            rows = values // columns
        rows = min(rows, power_of_two(domain.height))
        warps = max(1, min(32, rows * columns // 64, warps * math.ceil(rows * columns / max(values, 4096))))
        configs.append({"BLOCK_M": rows, "BLOCK_N": columns, "num_warps": warps})
    small = math.prod(domain.shape) < 2**20  # over in the time of a launch, whatever the tiles
    return _distinct(configs)[: 1 if small else None]


def _distinct(configs: list[Config]) -> list[Config]:
    return [config for position, config in enumerate(configs) if config not in configs[:position]]
