"""How the time to profile grows with the program: the same tiled loop at three lengths, in both orders."""

import time
from typing import Any

from ranvier import sim, timing

with sim.simulating():
    import nki
    import nki.isa as nisa
    import nki.language as nl

COLUMNS, TILES_ACROSS = 64, 40
LENGTHS = (1000, 4000, 16000)


def scaled(x: Any) -> Any:
    y = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for row in range(0, x.shape[0], 128):
        for column in range(0, x.shape[1], COLUMNS):
            tile = nl.ndarray((128, COLUMNS), x.dtype, buffer=nl.sbuf)
            nisa.dma_copy(tile, x[row : row + 128, column : column + COLUMNS])
            nisa.tensor_scalar(tile, tile, nl.multiply, 2.0)
            nisa.dma_copy(y[row : row + 128, column : column + COLUMNS], tile)
    return y


def seconds_each(tiles: int, reorder: bool) -> float:
    start = time.process_time()
    with sim.simulating("trn2"):
        trace = sim.trace_kernel(
            nki.jit(scaled), sim.Spec((128 * tiles // TILES_ACROSS, TILES_ACROSS * COLUMNS), "float32")
        )
    timing.profile_traces([trace], timeline=True, reorder=reorder)
    return (time.process_time() - start) / (3 * tiles)


def main() -> None:
    print("| Order | Instructions | us for each, tracing included | Ratio to the shortest |\n|---|--:|--:|--:|")
    for reorder in False, True:
        times = [seconds_each(tiles, reorder) for tiles in LENGTHS]
        for tiles, each in zip(LENGTHS, times, strict=True):
            print(
                f"| {'reordered' if reorder else 'source'} | {3 * tiles:,} | {1e6 * each:.0f} | {each / times[0]:.2f} |"
            )


if __name__ == "__main__":
    main()
