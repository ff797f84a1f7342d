"""Lines of a loop that see only a part of the batch. Micro-batches stand in for workers here."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import pscluster.torch as ps
from pscluster import InputError

DATA = torch.linspace(-2, 2, 44).view(11, 4).sin()


def labels(x):
    return x[:, :3].argmax(1)


def masked(x):
    return x[:, 0] > 0


def penalty(model):
    return 0.01 * sum(param.square().sum() for param in model.parameters())


LOSSES = {
    "mse, summed": lambda m, x: F.mse_loss(m(x), x[:, :3], reduction="sum"),
    "half of that": lambda m, x: 0.5 * F.mse_loss(m(x), x[:, :3], reduction="sum"),
    "l1, summed": lambda m, x: F.l1_loss(m(x), x[:, :3], reduction="sum"),
    "smoothed, summed": lambda m, x: F.cross_entropy(m(x), labels(x), reduction="sum", label_smoothing=0.1),
    "soft targets": lambda m, x: F.cross_entropy(m(x), x[:, :3].softmax(1)),
    "batchmean": lambda m, x: F.kl_div(m(x).log_softmax(1), x[:, :3].softmax(1), reduction="batchmean"),
    "summed by hand": lambda m, x: ((m(x) - x[:, :3]) ** 2).sum(),
    "summed, with a penalty": lambda m, x: (m(x) ** 2).sum() + penalty(m),
    "a mean, with half a penalty": lambda m, x: (m(x) ** 2).mean() + penalty(m) / 2,
    "a sum times one over the count": lambda m, x: (m(x) ** 2).sum() * (1 / len(x)),
    "a sum of means": lambda m, x: (m(x) ** 2).mean(0).sum(),
    "a stack of means": lambda m, x: torch.stack([m(x).mean(), (m(x) ** 2).mean()]).sum(),
    "ignored targets": lambda m, x: F.cross_entropy(m(x), labels(x).masked_fill(masked(x), -100)) / 4,
    "a cosine head with a class for each sample": lambda m, x: F.cross_entropy(
        F.normalize(m[0](x)) @ F.normalize(m[2].weight).T, labels(x)
    ),
    "a mask": lambda m, x: (
        (F.cross_entropy(m(x), labels(x), reduction="none") * masked(x)).sum() / masked(x).sum()
    ),
}


@pytest.fixture
def model(device, monkeypatch):
    monkeypatch.setitem(globals(), "DATA", DATA.to(device))
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).to(device)


def sgd(module):
    return optim.SGD(module.parameters(), lr=0.02)


def passes(job, micro_batch, steps=3):
    return job.batches(DATA, batch=11, steps=steps, micro_batch=micro_batch, shuffle=False)


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_needs_no_weight(name, model):
    twin = copy.deepcopy(model)
    job = ps.join(model, sgd(model))
    for x in passes(job, 4):
        LOSSES[name](model, x).backward()
        job.step()
    for _ in range(3):
        LOSSES[name](twin, DATA).backward()
        sgd(twin).step(), twin.zero_grad()
    assert_same(model, twin)


def test_in_batch_negatives_are_refused_and_one_piece_cures_that(model):
    def loss(net, x):
        scores = F.normalize(net(x)) @ F.normalize(net(x.cos())).T * 20
        return F.cross_entropy(scores, torch.arange(len(x), device=x.device))

    twin = copy.deepcopy(model)
    with pytest.raises(InputError, match="pieces=1"):
        for x in passes(ps.join(model, sgd(model)), 4):
            loss(model, x).backward()
    job = ps.join(model := copy.deepcopy(twin), sgd(model))
    for x in job.batches(DATA, batch=11, steps=1, pieces=1):
        loss(model, x).backward()
        job.step()
    loss(twin, DATA).backward()
    sgd(twin).step()
    assert_same(model, twin)


def test_adversarial_weights_are_refused_and_one_piece_cures_that(model):
    def both_gradients(net, x):
        net(x).square().mean().backward()
        weight, kept = net[0].weight, net[0].weight.data.clone()
        weight.data.add_(weight.grad / weight.grad.norm())
        net(x).square().mean().backward()
        weight.data.copy_(kept)

    twin, job = copy.deepcopy(model), ps.join(model, sgd(model))
    with pytest.raises(InputError, match=r"FGM.*pieces=1"):
        for x in passes(job, 4):
            both_gradients(model, x)
            job.step()
    job = ps.join(model := copy.deepcopy(twin), sgd(model))
    for x in job.batches(DATA, batch=11, steps=1, pieces=1):
        both_gradients(model, x)
        job.step()
    both_gradients(twin, DATA)
    sgd(twin).step()
    assert_same(model, twin)


def test_a_clip_holds_when_the_last_pass_is_left_out(model):
    twin = copy.deepcopy(model)
    job = ps.join(model, sgd(model))
    for x in passes(job, 8):
        if len(x) == 8:
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        job.step(weight=len(x) * (len(x) == 8))
    for _ in range(3):
        twin(DATA[:8]).square().mean().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.01)
        sgd(twin).step(), twin.zero_grad()
    assert_same(model, twin)


def test_lines_after_a_step_count_once_though_they_write_through_data(model):
    def train(student, micro_batch):
        both = nn.ModuleList([student, copy.deepcopy(student).requires_grad_(False)])
        average = copy.deepcopy(student)
        job = ps.join(both, sgd(student))
        for x in passes(job, micro_batch):
            (student(x) - both[1](-x)).square().mean().backward()
            job.step()
            student[0].weight.data.mul_(0.9)
            for follower in (both[1], average):
                for own, other in zip(follower.parameters(), student.parameters(), strict=True):
                    own.data.lerp_(other.data, 0.3)
        return nn.ModuleList([both, average])

    assert_same(train(copy.deepcopy(model), 4), train(model, None))


def test_a_turn_that_adds_to_the_last_ones_gradients_is_refused(model):
    first, second = sgd(model[0]), sgd(model[2])
    job = ps.join(model, [first, second])
    with pytest.raises(InputError, match=r"keep the script's zero_grad"):
        for x in passes(job, None):
            model(x).mean().backward()
            job.step(optimizer=first)
            model(x).square().mean().backward()


def test_a_clip_that_spans_two_turns_and_a_closure_on_a_part_are_refused(model):
    first, second = sgd(model[0]), sgd(model[2])
    job = ps.join(model, [first, second])
    model(next(batches := passes(job, 4))).mean().backward()
    with pytest.raises(InputError, match="a closure would compute on one micro-batch"):
        job.step(closure=lambda: 0)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(InputError, match="clipped along with"):
        job.step(optimizer=first)
    batches.close()


def test_an_evaluation_puts_layers_back_with_their_own_train(model):
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model.append(Merging())[1].eval()
    figures = ps.join(model, sgd(model)).evaluate(DATA, lambda x: {"merged": model[3].merged})
    assert figures == {"merged": 1} and not model[3].merged and not model[1].training


def test_a_rate_by_hand_and_a_held_locals_are_left_alone(model):
    optimizer = sgd(model)
    optimizer.param_groups[0]["initial_lr"] = 0.1
    settings = locals()
    next(passes(ps.join(model, optimizer), None))
    assert settings["optimizer"] is optimizer
