import pytest
import torch

from sgm.inference.microbatch import Batch, NoChunk, check, gather, scatter


@pytest.mark.parametrize(("chunks", "lengths"), [(1, [5]), (2, [3, 2]), (9, [1] * 5)])
def test_a_tensor_comes_back_with_its_gradient(chunks, lengths):
    x = torch.arange(10.0).view(5, 2).requires_grad_()
    batches = scatter(x, chunks=chunks)
    assert [len(batch.tensor) for batch in batches] == lengths
    y = gather([batch.call(torch.square) for batch in batches])
    y.sum().backward()
    assert torch.equal(y, x**2)
    assert torch.equal(x.grad, 2 * x)


def test_other_values_are_repeated_then_listed():
    x, table = torch.arange(3), torch.arange(5)
    batches = scatter("name", x, NoChunk(table), None, chunks=4)
    assert [batch[2] is table for batch in batches] == [True] * 3
    names, joined, tables, nothing = gather(batches)
    assert (names, nothing) == (["name"] * 3, [None] * 3)
    assert torch.equal(joined, x)
    assert torch.equal(tables, table.repeat(3))


def test_an_atomic_batch():
    a, b = torch.zeros(1), torch.ones(1)
    batch = Batch(a)
    assert batch.atomic and batch.tensor is a and batch.values is a
    assert (len(batch), list(batch), batch.find_tensor_idx()) == (1, [a], 0)
    batch[0] = b
    assert batch.tensor is b
    batch[:] = (a,)
    assert batch[0] is a
    with pytest.raises(IndexError):
        batch[1]
    with pytest.raises(IndexError):
        batch[:] = (a, b)


def test_a_batch_of_several_values():
    a = torch.zeros(1, device="meta")
    batch = Batch([3, a])
    assert not batch.atomic and not hasattr(batch, "tensor")
    assert (len(batch), batch.find_tensor_idx(), batch.get_device().type) == (2, 1, "meta")
    batch[0] = 4
    assert batch.call(lambda number, tensor: (tensor, number + 1)).values == (a, 5)
    batch[:] = (a, 1, 2)
    assert batch.values == (a, 1, 2)


def test_faulty_inputs_raise_what_pytorch_raised():
    x = torch.zeros(2)
    check("cpu", 1, x)
    with pytest.raises(TypeError, match="at least one tensor"):
        check("cpu", 1)
    with pytest.raises(ValueError, match="meta"):
        check("cpu", x, x.to("meta"))
    with pytest.raises(TypeError, match="at least one tensor"):
        Batch([1])
    with pytest.raises(TypeError, match="wraps a tensor"):
        NoChunk(1)
    with pytest.raises(RuntimeError, match="NoChunk"):
        scatter(x, torch.zeros(1), chunks=2)
    with pytest.raises(TypeError, match="int, str"):
        gather([Batch([x, 1]), Batch([x, "a"])])
