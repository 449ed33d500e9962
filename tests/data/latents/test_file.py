import json
import os
import weakref
import zlib
from contextlib import suppress

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sgm.data.latents.file import LatentInfo, LatentReader, Recipe, SourceInfo, VideoSpec, write_latent
from sgm.errors import UserError
from sgm.io import tensor_files
from tests.helpers.paths import RELEASED

INFO = LatentInfo(
    SourceInfo("café/x.mp4", 100, 2**62),
    Recipe("sample", ["a", "b", "c"], "frame", {"scaling_factor": 0.7}, True, {"size": [8, 8]}),
    VideoSpec(3, 16, 24, "30000/1001", "4/3", [0.0, 0.1, 0.5]),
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


def test_a_latent_of_version_1_opens():
    path = RELEASED / "latent_version_1.safetensors"
    assert torch.equal(read(path), load_file(path)["sample"]) and LatentReader(path).info == INFO


def test_the_checksum_is_as_documented(tmp_path):
    write_latent(tmp_path / "z.safetensors", [Z], lambda: INFO)
    with safe_open(tmp_path / "z.safetensors", "pt") as file:
        description = file.metadata()["halo_vae_latent"]
    checksum = f"{zlib.crc32(description.encode() + Z.numpy().tobytes()):08x}"
    with safe_open(tmp_path / "z.safetensors", "pt") as file:
        assert file.metadata() == {"halo_vae_latent": description, "halo_vae_crc32": checksum}


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    path = tmp_path / "z.safetensors"
    write_latent(path, [Z], lambda: INFO)
    whole = path.read_bytes()
    for position in range(whole.index(b"version"), len(whole), 7):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with suppress(UserError):
            assert torch.equal(read(path), Z) and LatentReader(path).info == INFO
    path.write_bytes(whole[: -Z.nbytes] + bytes(Z.nbytes))
    with pytest.raises(UserError, match=r"checksum.*verify=True"):
        next(LatentReader(path).chunks(1))


@pytest.mark.parametrize(("name", "reads"), [("z.safetensors", 4), ("z.pt", 4), ("legacy.pt", 1)])
def test_a_file_is_opened_once_a_block_not_once_a_slice(name, reads, tmp_path, monkeypatch):
    z, path = Z.repeat(1, 1, 21, 1, 1), tmp_path / name
    if name == "z.safetensors":
        save_file({"latent": z}, path)
    else:
        torch.save(z, path, _use_new_zipfile_serialization=name == "z.pt")
    calls, real = [], tensor_files.TensorFile._read
    monkeypatch.setattr(tensor_files.TensorFile, "_read", lambda *args: calls.append(1) or real(*args))
    monkeypatch.setattr(tensor_files, "_MAPPED_VALUES", z[:, :, :31].numel())
    chunks = list(LatentReader(path, 4).chunks(2))
    assert [chunk.shape[2] for chunk in chunks] == [2] * 52 + [1] and torch.equal(torch.cat(chunks, 2), z)
    assert len(calls) == reads


def test_names_that_are_not_utf8(tmp_path):
    torch.save(Z, tmp_path / "z.pt")
    assert torch.equal(read((tmp_path / "z.pt").rename(tmp_path / "caf\udce9.pt")), Z)
    save_file({"latent": Z}, tmp_path / "z.safetensors")
    with pytest.raises(UserError, match="is not UTF-8"):
        read((tmp_path / "z.safetensors").rename(tmp_path / "caf\udce9.safetensors"))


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
    ("description", "message"), [({"version": 4}, "format 4"), ({"version": 1}, "damaged")]
)
def test_an_unknown_description_is_refused(description, message, tmp_path):
    save_file({"sample": Z}, tmp_path / "z.safetensors", {"halo_vae_latent": json.dumps(description)})
    with pytest.raises(UserError, match=message):
        read(tmp_path / "z.safetensors")
