"""Train a teacher and its student on the CPU, and count the work of the shipped students of Wan.

python -m benchmarks.distillation runs/cpu_teacher runs/cpu_student
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import torch

from benchmarks.footage import ROOT, psnr, train
from benchmarks.measure import seconds
from benchmarks.quality import held_out, reconstruct
from benchmarks.roofline import Cost, Counter
from sgm.config import load_config
from vae_modules import load_vae
from vae_modules.distillation import build_student

WAN_LATENTS = {"wan2_1": (16, 21, 60, 104), "wan2_2": (48, 31, 44, 80)}  # 81x480x832 and 121x704x1280
TIMED_LATENTS = ((16, 5, 16, 16), (16, 9, 60, 104))
REPEATS = 3


@torch.no_grad()
def wan_counts(name: str) -> list[Cost]:
    """The roofline counts of the teacher's and the student's decoding, in bfloat16."""
    config = load_config([ROOT / f"configs/models/{name}.yaml"]).target("model")
    teacher = load_vae(None, torch.bfloat16, "meta", config=config)
    decoder = load_config([ROOT / f"configs/recipes/distill_{name}.yaml"]).get("model.params.decoder_config")
    costs = []
    for vae in (teacher, build_student(teacher, decoder)):
        with Counter() as counter:
            vae.decode(torch.empty(1, *WAN_LATENTS[name], dtype=vae.dtype, device="meta"))
        costs.append(counter.total)
    return costs


@torch.no_grad()
def compare(teacher_run: Path, student_run: Path, others: list[str]) -> None:
    models = load_vae(teacher_run), load_vae(student_run)
    for name, x in held_out(others).items():
        teacher, student = (psnr(x, reconstruct(vae, x)) for vae in models)
        print(f"{name}: teacher {teacher:.2f} dB, student {student:.2f} dB")
    for shape in TIMED_LATENTS:
        z = torch.randn(1, *shape)
        _, *turns = ([seconds(partial(vae.decode, z)) for vae in models] for _ in range(1 + REPEATS))
        teacher, student = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
        print(f"Decoding {shape}: {teacher:.0f} and {student:.0f} ms, {teacher / student:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distillation", description=__doc__)
    parser.add_argument("teacher", type=Path, help="the teacher's folder; a finished run is only scored")
    parser.add_argument("student", type=Path, help="the student's, likewise")
    parser.add_argument("others", nargs="*", help="more videos to score")
    args = parser.parse_args()
    train(args.teacher, ["cpu_10min", "cpu_teacher"], ranks=2)
    train(args.student, ["cpu_10min", "cpu_student"], f"args.teacher={args.teacher}", ranks=2)
    compare(args.teacher, args.student, args.others)
    for name in WAN_LATENTS:
        teacher, student = wan_counts(name)
        print(f"{name}, counted: teacher {teacher}, student {student}")


if __name__ == "__main__":
    main()
