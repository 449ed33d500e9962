import pytest
import torch

from sgm.metrics.side_by_side import side_by_side


@pytest.mark.parametrize("shape", [(3, 2, 48, 48), (4, 2, 480, 832), (3, 1, 400, 48)])
def test_each_half_has_its_own_label_in_its_corner(shape):
    height, width = shape[2:]
    video = side_by_side(torch.zeros(shape), torch.zeros(shape))
    assert video.shape == (*shape[:3], 2 * width)
    left, right = video.chunk(2, dim=-1)
    assert not torch.equal(left, right)
    for half in (left, right):
        assert half[:3].min() == -1 and half[:3].max() > 0.5
        assert not half[..., height // 3 :, :].any() and not half[..., 3 * width // 4 :].any()
        assert (half[3:] == (half[:1] != 0)).all()  # the label is opaque


def test_a_label_never_hides_a_small_picture():
    a, b = torch.rand(2, 3, 1, 32, 200)
    assert torch.equal(side_by_side(a, b), torch.cat([a, b], dim=-1))
