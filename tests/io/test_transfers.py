"""Copies between the host and a GPU arrive whole, though nothing waits for them on the way."""

import pytest
import torch

from sgm.io.transfers import download, upload


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chunks_in_flight_come_back_in_order(name):
    device, chunks = (
        torch.device(name),
        torch.randn(6, 3, 256, 256, generator=torch.Generator().manual_seed(0)),
    )
    arrivals = []
    for chunk in chunks:
        x = upload(chunk, device)
        assert x.device.type == name
        arrivals.append(download(2 * x.mT, x.amax()))
    for chunk, arrival in zip(chunks, arrivals, strict=True):
        doubled, largest = arrival()
        assert torch.equal(doubled, 2 * chunk.mT)
        assert largest == chunk.amax()
