"""Speed and memory of the full-size models, beside their peers. Run nothing else meanwhile."""

import argparse
import platform
from collections.abc import Iterator

import torch

from benchmarks import data, host, least_budgets, limits, memory, ranks, roofline, sessions, speed, stripes
from benchmarks.peers import CPU_PEERS
from benchmarks.released_weights import REPOSITORIES, fetch
from benchmarks.setting import PUBLISHED, WITHOUT_PEER, Setting, parse_size
from benchmarks.tables import TABLES, TASKS, Selection
from sgm.parallel.plan import KERNELS

# Each with its default size.
SECTIONS = {
    "sampling": (speed.sampling, "17x128x192"),
    "training": (speed.training, "17x64x96"),
    "memory": (memory.memory, "17x256x384"),
    "budgets": (memory.budgets, "25x128x192"),
    "least": (least_budgets.least_budgets, ""),
    "stripes": (stripes.counted, ""),
    "halved": (stripes.timed, "17x320x576"),
    "streaming": (memory.streaming, "25x64x96"),
    "scaling": (ranks.scaling, "17x128x192"),
    "activations": (ranks.activations, "17x64x96"),
    "roofline": (roofline.roofline, ""),
    "sessions": (sessions.sessions, "21x96x128"),
    "host": (host.host, ""),
    "limits": (limits.limits, "17x128x192"),
    "manifest": (data.manifest, ""),
    "rerun": (data.rerun, ""),
    "encoding": (data.encoding, "9x64x96"),
}


def _settings(args: argparse.Namespace, model: str, default_size: str) -> list[Setting]:
    if model in REPOSITORIES:
        fetch(model)
    size = parse_size(args.size or default_size)
    dtypes = [getattr(torch, dtype) for dtype in args.dtype]
    return [Setting(model, size, args.device, dtype, args.repeats, args.kernels) for dtype in dtypes]


def _lines(name: str, args: argparse.Namespace) -> Iterator[str]:
    if name == "scaling" and args.device == "cuda" and torch.cuda.device_count() < 2:
        yield "scaling: skipped, since it needs two cards"
    elif name in SECTIONS:
        section, default_size = SECTIONS[name]
        for model in args.model or ["cogvideox"]:
            yield from section(_settings(args, model, default_size))
    elif args.device == "cuda":
        yield f"{name}: skipped, since it is a table for CPUs. On a GPU, run `make gpu-check`."
    else:
        table = TABLES[name]
        yield f"\n{table.header}"
        for model in args.model or table.models:
            yield from table.rows(_settings(args, model, default_size=""), Selection(args.task, args.skip))
        if any(map(speed.peer_is_emulated, _settings(args, "cogvideox", default_size=""))):
            yield "\nbfloat16 is left out: without its instructions, diffusers would take hours."
        yield ""


def main() -> None:
    names = [*TABLES, *SECTIONS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(names)}; default: all")
    parser.add_argument(
        "--model", nargs="+", choices=[*PUBLISHED, *WITHOUT_PEER], help="default: each section's own"
    )
    parser.add_argument("--task", nargs="+", choices=TASKS, default=TASKS, help=f"for {' and '.join(TABLES)}")
    parser.add_argument(
        "--skip",
        nargs="+",
        choices=[name for name in CPU_PEERS if name != "diffusers"],
        default=(),
        help="peers to leave out; until it is cached, compiling a video model takes minutes",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--size", help="frames x height x width, such as 49x480x720; default: each section's own"
    )
    parser.add_argument(
        "--dtype", nargs="+", choices=("float32", "bfloat16"), default=["float32", "bfloat16"]
    )
    parser.add_argument("--kernels", choices=KERNELS, default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.sections) - set(names):
        parser.error(f"unknown section {unknown.pop()}; choose from {', '.join(names)}")

    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {cpu if args.device == 'cpu' else torch.cuda.get_device_name()}")
    for name in args.sections or names:
        for line in _lines(name, args):
            print(line, flush=True)


if __name__ == "__main__":
    main()
