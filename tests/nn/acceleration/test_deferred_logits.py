"""Logits that wait to be read give what ordinary ones would, whenever and however they are read."""

import copy
import io
import math

import pytest
import torch
from torch.nn import functional

import opweld
from support.acceleration import VOCABULARY, assert_same, batch, gradients, ops_called, tiny, twins

LABELS = batch()["labels"].flatten()


def saved(logits):
    file = io.BytesIO()
    torch.save(logits, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def written(logits):
    wide, view = logits * 2, logits.view(-1, VOCABULARY)
    logits.mul_(3)
    return wide.sum() + functional.cross_entropy(view, LABELS)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def loss_of(logits, **options):
    return functional.cross_entropy(logits.view(-1, VOCABULARY), LABELS, **options)


USES = {
    "slice": lambda x: x[:, :-1].softmax(-1)[..., 0],
    "custom function": lambda x: Doubled.apply(x).square(),
    "an op": lambda x: opweld.cross_entropy(x, batch()["labels"]),
    "in place": written,
    "each row": lambda x: loss_of(x, reduction="none", label_smoothing=0.1),
    "weighted classes": lambda x: loss_of(x, weight=torch.arange(50.0)),
    "temperature": lambda x: loss_of(x / 2),
    "another cap": lambda x: loss_of(torch.tanh(x / 2) * 3),
    "detached": lambda x: loss_of(x.detach()) + loss_of(x.detach().requires_grad_()),
    "list": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.tensor(x.detach().numpy()),
    "saved": saved,
    "reshaped in place": lambda x: x.transpose_(1, 2).unsqueeze_(0)[0, :, 7].clone(),
    "shared": lambda x: x.detach().share_memory_(),
    "copied": lambda x: copy.deepcopy(x.detach()),
    "text": lambda x: torch.tensor(float(f"{x[0, 0, 0]:.3f}") * ("tensor([[[" in repr(x))),
}


@pytest.mark.parametrize("use", USES)
def test_each_use_of_the_logits(use):
    found = []
    for model in twins(tiny()):
        outputs = model(**batch())
        value = USES[use](outputs.logits)
        (outputs.loss + value.mean()).backward()
        found.append((value.detach(), gradients(model)))
    assert_same(*found, 1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_they_are_not_made_for_the_loss_and_are_right_after_the_weights_change(name):
    found = []
    for model in twins(tiny(name)):
        outputs = model(**batch(), output_hidden_states=True)
        outputs.loss.backward()
        torch.optim.AdamW(model.parameters(), 0.5, fused=True).step()
        outputs.hidden_states[-1].detach().zero_()
        found.append(outputs.logits)
    assert found[1].storage_.value is None
    assert_same(found[1].clone(), found[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    plain, fast = twins(tiny().eval())
    with mode(), ops_called() as called:
        got, want = fast(**batch()), plain(**batch())
    assert "linear_cross_entropy" in called
    assert_same((got.loss, got.logits.clone()), (want.loss, want.logits))
    assert type(fast(batch()["input_ids"]).logits) is torch.Tensor


def test_no_target_that_counts_and_a_count_of_the_callers():
    plain, fast = twins(tiny())
    ignored = batch() | {"labels": torch.full((3, 9), -100)}
    loss = fast(**ignored).loss
    loss.backward()
    assert math.isnan(loss.item()) and math.isnan(plain(**ignored).loss.item())
    assert not any(grad.any() for grad in gradients(fast).values())
    counted = batch() | {"num_items_in_batch": torch.tensor(40)}
    assert_same(fast(**counted).loss, plain(**counted).loss)


def retained(loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def hooked(loss, logits):
    logits.register_hook(lambda grad: grad * 3)
    loss.backward()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("ask", [retained, hooked, torch.autograd.grad])
def test_their_own_gradient(name, ask):
    assert_same(*((ask(*model(**batch())[:2]), gradients(model)) for model in twins(tiny(name))))


def test_logits_that_come_to_need_a_gradient():
    def gradient(model):
        with torch.no_grad():
            logits = model(**batch()).logits
        loss_of(logits.requires_grad_()).backward()
        return logits.grad

    assert_same(*map(gradient, twins(tiny())))


def test_what_cannot_be_done_to_them_says_so():
    logits = twins(tiny())[1](**batch()).logits.detach()
    with pytest.raises(RuntimeError, match="clone them before"):
        logits.data = torch.ones(3)
    with pytest.raises(RuntimeError, match="clone them before"):
        logits.set_(torch.ones(3))


@pytest.mark.parametrize("label", [VOCABULARY, -1])
def test_a_label_out_of_range_raises_as_before(label):
    for model in twins(tiny()):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            model(**batch() | {"labels": torch.full((3, 9), label)})
