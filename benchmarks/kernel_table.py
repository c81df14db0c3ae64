"""Our expert FFN and attention beside their peers, through the real TPU and GPU compilers. Needs no accelerator.

Tokamax is included if it is installed. Figures are kept in the cache folder, so only the first run is slow.
"""

import argparse
import itertools

import jax

from kernel_figures.rows import Row, compile_rows
from pagedmoe.compare.check.contest import MOST_STREAMS, OURS
from pagedmoe.compare.check.peers import TOKAMAX, XLA
from pagedmoe.compare.compilers import with_compiler
from pagedmoe.compare.platforms import read_platform
from pagedmoe.kernels.formats.quantised import BITS
from pagedmoe.models.weights.source import open_model

MOST_DECODE_BYTES = 1.1  # Over the weights of the chosen experts.
COLUMNS = (
    "platform | model | job | tokens | kernel | tiling | "
    "MB moved | over least | kcycles | matrix use | registers | spills, B | shared, KiB"
)


def cells(row: Row) -> list[str]:
    if row.error:
        return [f"refused: {row.error.replace('|', '/')}", *[""] * 6]
    figures = [
        (row.bytes_moved, 1e6, ",.1f"),
        (row.over_least, 1, ".2f"),
        (row.cycles, 1e3, ",.0f"),
        (row.matrix_use, 1, ".1%"),
        (row.registers, 1, ".0f"),
        (row.spill_bytes, 1, ".0f"),
        (row.shared_bytes, 1024, ".0f"),
    ]
    return ["" if value is None else format(value / unit, style) for value, unit, style in figures]


def missed_targets(rows: list[Row]) -> list[str]:
    """Of one job's rows."""
    ours = next((row for row in rows if row.maker == OURS), None)
    if ours is None or ours.error:
        return ["our kernel was refused"] if ours else []
    missed = [f"{ours.spill_bytes} bytes spilled"] if ours.spill_bytes else []
    if ours.tokens <= MOST_STREAMS and ours.job.startswith("experts") and (ours.over_least or 0) > MOST_DECODE_BYTES:
        missed.append(f"{ours.over_least:.2f} times the weights moved")
    best = max(rows, key=lambda row: row.matrix_use or 0)
    if ours.tokens > MOST_STREAMS and (best.matrix_use or 0) > (ours.matrix_use or 0):
        missed.append(f"matrix use {ours.matrix_use:.1%}, against {best.matrix_use:.1%} for {best.maker}")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platforms", nargs="+", default=["tpu-v6e-1", "gpu-h100-1", "gpu-rtx3090"])
    parser.add_argument("--models", nargs="+", default=["gemma4-26b-a4b", "mixtral-8x7b", "qwen3-30b-a3b"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096])
    parser.add_argument("--makers", nargs="+", default=[OURS, "megablox", "splash", "JAX", TOKAMAX, XLA])
    parser.add_argument("--expert_dtype", choices=BITS, help="list only the experts, in this format")
    options = parser.parse_args()
    platforms = [read_platform(name) for name in options.platforms]
    if any(platform.kind != "gpu" and platform.generation != "TPU v6 lite" for platform in platforms):
        parser.error("the platforms must be GPUs or a TPU v6e, whose matrix unit the cycles are worked out for")
    print(f"All figures are compiled, with JAX {jax.__version__}, in bfloat16. XLA's bytes are a lower bound.\n")
    print(f"| {COLUMNS} |\n|---|---|---|--:|---|---|{'--:|' * 7}")
    missed, bits = [], BITS.get(options.expert_dtype)
    for platform, model in itertools.product(platforms, options.models):
        rows, job = [], (platform, open_model(model).architecture, options.tokens)
        # XLA's programs get a process of their own, which spares the TPU compiler dumping every fusion.
        for makers in filter(None, ([x for x in options.makers if x != XLA], [XLA] * (XLA in options.makers))):
            rows += with_compiler(platform.kind, compile_rows, *job, makers, bits, time_limit=3600)  # pyright: ignore[reportArgumentType]
        rows.sort(key=lambda row: (row.job != "experts", *row[:2]))
        for (name, tokens), group in itertools.groupby(rows, key=lambda row: row[:2]):
            group = list(group)
            for row in group:
                print(
                    "|",
                    " | ".join([platform.name, model, name, str(tokens), row.maker, row.tiling, *cells(row)]),
                    "|",
                    flush=True,
                )
            missed += [f"{platform.name}, {model}, {name}, {tokens} tokens: {miss}" for miss in missed_targets(group)]
    if OURS in options.makers:
        print("\nTargets missed:" if missed else "\nEvery target holds.", *missed, sep="\n- ")


if __name__ == "__main__":
    main()
