"""The norms and fingerprints by which edits are noticed."""

import pytest
import torch

from pscluster.worker.torch.state import measures


@pytest.fixture
def tensors(device):
    """More than one launch takes, of awkward lengths, and with some that no kernel of ours can read."""
    torch.manual_seed(0)
    lengths = [*range(1, 251), 32_767, 32_768, 32_769, 3_000_001]
    plain = [torch.randn(length, device=device) - 1 for length in lengths]
    image = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    return [
        plain[40].bfloat16(),
        *plain[:9],
        plain[99][::3],
        *plain[9:],
        plain[7].double(),
        image,
        plain[-1][1:],
    ]


def test_they_are_pytorchs_whatever_else_is_in_the_list(tensors, device):
    assert device == "cpu" or measures._kernels(tensors[0].device)
    found = measures.fingerprint(tensors).view(2, -1)
    exact = torch.stack([own.double().norm() for own in tensors]).float()
    torch.testing.assert_close(found[0, 1:], exact[1:], rtol=1e-5 if device == "cuda" else 1e-3, atol=0)
    assert found[1].tolist() == [own.max().float().item() for own in tensors]
    assert torch.equal(measures.norms(tensors), found[0])
    assert torch.equal(measures.norms(tensors[11:-3]), found[0, 11:-3])


def test_an_empty_tensor_and_one_that_is_not_finite(device):
    tensors = [torch.tensor(values, device=device) for values in ([], [1, torch.nan], [1, -torch.inf])]
    expected = torch.tensor([0, torch.nan, torch.inf], device=device)
    torch.testing.assert_close(measures.norms(tensors), expected, equal_nan=True)


def test_the_norms_of_the_same_tensors_follow_one_that_is_edited_or_replaced(device):
    params = [torch.nn.Parameter(torch.randn(size, device=device)) for size in (5, 3000, 70)]
    measure = measures.Norms(params)
    for change in (lambda own: own, lambda own: own.mul_(2), lambda own: own[:9] + 1, torch.Tensor.double):
        params[1].data = change(params[1].data)
        torch.testing.assert_close(measure(), torch.stack([own.detach().norm().float() for own in params]))
