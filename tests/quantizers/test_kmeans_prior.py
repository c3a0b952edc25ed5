import pytest
import torch
from torch.testing import assert_close

from fasttok import FasttokError, SoftRVQ


def test_each_code_counts_that_many_frames_at_the_mean(device):
    frames = torch.tensor([[[9.0, 1], [9, 1], [9, 1], [-3, 5]]], device=device)  # the mean is 6, 2
    quantizer = SoftRVQ(
        dim=2,
        num_quantizers=1,
        codebook_size=2,
        kmeans_init=True,
        kmeans_prior=1,
        learnable_codebook=True,
    ).to(device)
    codes = quantizer(frames)[0][0, 2:]
    assert_close(codes.cpu(), torch.tensor([[8.25, 1.25], [1.5, 3.5]]))


@pytest.mark.parametrize("prior", [-1, float("nan"), float("inf")])
def test_a_prior_that_is_no_count_is_refused(prior):
    with pytest.raises(FasttokError, match="kmeans_prior"):
        SoftRVQ(dim=2, num_quantizers=1, codebook_size=2, kmeans_prior=prior)
