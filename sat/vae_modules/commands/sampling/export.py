"""`--task export`: the model as a diffusers folder, or as SAT's 3d-vae.pt."""

from sgm.data.latent_tensors import TORCH_SUFFIXES
from sgm.errors import UserError
from sgm.parallel import Plan
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.outputs import claim, output_path
from vae_modules.weights.export import check_not_pipeline, save_diffusers, save_sat


def run(context: Context) -> None:
    context.world.once(lambda: _export(context))


def _export(context: Context) -> None:
    output = output_path(context.args)
    is_sat = output.suffix.lower() in TORCH_SUFFIXES
    if not is_sat and (output.is_file() or output.suffix.lower() == ".safetensors"):
        raise UserError(f"{output} names a file. Give a folder for diffusers, or a .pt file for SAT.")
    check_not_pipeline(output)
    claim(context, output)
    save = save_sat if is_sat else save_diffusers
    save(context.load_as(context.dtype, "cpu", Plan()), output)
    print(f"Wrote {output}")
