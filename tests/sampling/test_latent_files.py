import json
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgm.data.latents import Footage, LatentInfo, LatentReader, Origin, Recipe, write_latent
from sgm.errors import UserError

INFO = LatentInfo(
    Origin("café/x.mp4", 100, 2**62),
    Recipe("sample", ["a", "b", "c"], "frame", {"scaling_factor": 0.7}, True, {"size": [8, 8]}),
    Footage(3, 16, 24, "30000/1001", "4/3", [0.0, 0.1, 0.5]),
)
Z = torch.randn(1, 4, 5, 2, 3, generator=torch.Generator().manual_seed(0))


def read(path, **options):
    return torch.cat(list(LatentReader(path, 4, **options).chunks(2)), dim=2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_chunks_become_one_tensor_that_safetensors_reads(dtype, tmp_path):
    z, path = Z.to(dtype, memory_format=torch.channels_last_3d), tmp_path / "z.safetensors"
    write_latent(path, z.split([1, 3, 1], dim=2), lambda: INFO)
    torch.testing.assert_close(load_file(path), {"sample": z}, rtol=0, atol=0)
    assert torch.equal(read(path), z)
    assert LatentReader(path).info == INFO


def test_written_chunks_are_let_go(tmp_path):
    written = []

    def chunks():
        for _ in range(5):
            assert sum(chunk() is not None for chunk in written) <= 1
            chunk = Z.clone()
            written.append(weakref.ref(chunk))
            yield chunk

    write_latent(tmp_path / "z.safetensors", chunks(), lambda: INFO)
    assert LatentReader(tmp_path / "z.safetensors").shape == (1, 4, 25, 2, 3)


@pytest.mark.parametrize(
    ("content", "axes", "expected"),
    [
        (Z, None, Z),
        (Z.transpose(1, 2), None, Z),
        ([Z[0]], None, Z),
        ({"latents": Z[0].transpose(0, 1), "mask": Z, "prompt": "a cat"}, None, Z),
        (Z.permute(0, 2, 3, 4, 1), "bthwc", Z),
        (Z[:, :, 0], "BCHW", Z[:, :, :1]),
        (Z[0, :, 0], None, Z[:, :, :1]),
    ],
)
def test_bare_tensors_are_put_in_order(content, axes, expected, tmp_path):
    torch.save(content, tmp_path / "z.pt")
    assert torch.equal(read(tmp_path / "z.pt", axes=axes), expected)


@pytest.mark.parametrize(
    ("content", "axes", "message"),
    [
        (torch.zeros(1, 16, 3, 2, 2), None, "4 latent channels"),
        (torch.zeros(4, 2), None, "4 latent channels"),
        (torch.zeros(2, 4, 3, 2, 2), None, "2 clips"),
        (torch.zeros(1, 4, 0, 2, 2), None, "empty"),
        (Z.long(), None, "floats"),
        (Z, "CTHW", "one letter an axis"),
        ({"a": Z, "b": Z}, None, "2 tensors"),
    ],
)
def test_a_tensor_that_is_no_latent_of_the_model_is_refused(content, axes, message, tmp_path):
    torch.save(content, tmp_path / "z.pt")
    with pytest.raises(UserError, match=message):
        read(tmp_path / "z.pt", axes=axes)


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"latent": Z, "extra": MakesAFolder()}, tmp_path / "z.pt")
    with pytest.raises(UserError, match="could run code"):
        read(tmp_path / "z.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "save"), [("z.pt", torch.save), ("z.safetensors", save_file)])
def test_half_downloads_and_lfs_pointers_are_called_so(name, save, tmp_path):
    path = tmp_path / name
    save({"latent": Z}, path)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match="cut short"):
        read(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(UserError, match="Git LFS pointer"):
        read(path)


@pytest.mark.parametrize(
    ("description", "message"), [({"version": 2}, "format 2"), ({"version": 1}, "damaged")]
)
def test_an_unknown_description_is_refused(description, message, tmp_path):
    save_file({"sample": Z}, tmp_path / "z.safetensors", {"halo_vae_latent": json.dumps(description)})
    with pytest.raises(UserError, match=message):
        read(tmp_path / "z.safetensors")
