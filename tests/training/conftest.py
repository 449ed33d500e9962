import pytest

from sgm.data.synthetic import write_clips
from tests.helpers.training import write_random_backbone


@pytest.fixture(scope="package")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    write_clips(folder, count=3, frames=30, size=32)
    return folder


@pytest.fixture(scope="package")
def data(clips):
    return f"args.train_data=[{clips}]"


@pytest.fixture(scope="package")
def vgg_folder(tmp_path_factory):
    return write_random_backbone(tmp_path_factory.mktemp("vgg"), "vgg")


@pytest.fixture(scope="package")
def resnet_folder(tmp_path_factory):
    return write_random_backbone(tmp_path_factory.mktemp("resnet"), "resnet18")
