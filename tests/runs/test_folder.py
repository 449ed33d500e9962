import subprocess
import sys

from tests.helpers.paths import RELEASED


def test_loading_and_sampling_a_run_import_no_part_of_the_trainer(tmp_path):
    program = """
import sys
from vae_modules import load_vae
from vae_modules.commands.sample import main
run, output = sys.argv[1:]
load_vae(run)
main(["--load", run, "--task", "generate", "--size", "16", "--frames", "1", "--output", output])
trainer = {"sgm.training", "vae_modules.training", "deepspeed", "sat", "tensorboard"}
assert not trainer & sys.modules.keys(), trainer & sys.modules.keys()
"""
    output = tmp_path / "out.png"
    subprocess.run([sys.executable, "-c", program, RELEASED / "training/run", output], check=True)
    assert output.is_file()
