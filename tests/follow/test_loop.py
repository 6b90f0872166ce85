"""Whatever a training loop does around its steps gives plain torch's numbers."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import rowbank as rb
from tests.follow.twins import Model, assert_close, assert_twins, batch, follow, train
from tests.models.test_programs import TORCHRUN, run


def adagrad(model):
    return optim.Adagrad(model.parameters(), 0.1, eps=1e-4)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_gradients_accumulate_until_they_are_zeroed(cluster, set_to_none, owner):
    def program(model):
        optimizer = adagrad(model)
        for step in range(9):
            model(batch(step)).backward()
            if step % 2:
                optimizer.step()  # Some steps apply what an earlier one did too.
            if step % 3 == 2:
                (model if owner == "model" else optimizer).zero_grad(set_to_none)
        return model.users.weight.grad is None

    assert_twins(cluster, program)


def test_a_long_accumulation_and_a_retained_graph_add_up(cluster):
    def program(model):
        for step in range(35):
            loss = model(batch(step))
            loss.backward(retain_graph=True)
            (loss / 2).backward()
        optim.SGD(model.parameters(), 0.01).step()

    assert_twins(cluster, program)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: nn.utils.clip_grad_norm_(p, 0.05),
        lambda p: nn.utils.clip_grad_norm_(p, 0.05, foreach=False),
        lambda p: nn.utils.clip_grad_norm_(p, 0.01, norm_type="inf"),
        lambda p: nn.utils.clip_grad_value_(p, 0.001),
        lambda p: [own.grad.data.mul_(3).norm() for own in p],
        lambda p: [own.grad.add_(torch.randn(own.shape), alpha=0.01).clone() for own in p],
        lambda p: p[0].grad[5:50].zero_().sum(),
        lambda p: setattr(p[0], "grad", p[0].grad * 2),
        lambda p: setattr(p[1], "grad", None),
    ],
)
def test_gradients_can_be_read_and_changed(cluster, change):
    def program(model):
        optimizer, results = optim.SGD(model.parameters(), 0.1), []
        for step in range(3):
            optimizer.zero_grad()
            model(batch(step)).backward()
            results.append(change(list(model.parameters())))
            model(batch(step + 5)).backward()
            optimizer.step()
        return results

    assert_twins(cluster, program)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_scaler_unscales_and_skips_an_overflow(cluster, fused, unscale):
    def program(model):
        optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-4, fused=fused)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            loss = model(batch(step))
            if step == 1:  # Only the table's gradient overflows.
                loss = loss + model.users(torch.tensor([3])).sum() * 1e38
            scaler.scale(loss).backward()
            if unscale:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32768

    assert_twins(cluster, program)


def test_autocast(cluster):
    def program(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch(0)) + (model.head.weight @ model.users.weight.T).float().mean()
        loss.backward()
        optim.SGD(model.parameters(), 0.5).step()
        return loss

    assert_twins(cluster, program)


def test_freezing_and_thawing(cluster):
    plain = Model()
    plain.users.requires_grad_(False)

    def program(model):
        optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-4)
        train(model, optimizer, range(2))
        model.users.weight.requires_grad = True
        model.items.requires_grad_(False)
        train(model, optimizer, range(2, 4))
        model.requires_grad_(True)
        train(model, optimizer, range(4, 6))

    assert_twins(cluster, program, plain)


def test_moving_the_model_keeps_the_table_remote(cluster):
    def program(model):
        optimizer = optim.SGD(model.parameters(), 0.5)
        model(batch(0)).backward()
        model.to("cpu").double().float().to(torch.float64)
        optimizer.step()
        train(model, optimizer)
        return model.users(batch(0)[:2]), model(batch(1))

    ours = assert_twins(cluster, program)
    assert_close(cluster.table("users").read([3]).double(), ours.users.weight[[3]])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile(cluster, backend):
    class Tied(Model):
        def forward(self, ids):
            logits = self.users(ids[:, 0]) @ self.users.weight.T
            return super().forward(ids) + logits.mean() + self.items.weight[:9].square().sum() / 9

    def program(model):
        torch.compiler.reset()
        train(torch.compile(model, backend=backend), adagrad(model))

    assert_twins(cluster, program, Tied())


def test_gradients_for_other_tensors_leave_the_table_alone(cluster):
    def program(model):
        loss = model(batch(0))
        (slope,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
        (table,) = torch.autograd.grad(loss, model.users.weight, retain_graph=True)
        assert model.users.weight.grad is None
        slope.square().sum().backward()  # A penalty on a gradient, which trains the rows.
        optim.SGD(model.parameters(), 0.5).step()
        return table

    assert_twins(cluster, program)


def test_activation_checkpointing_and_inference_mode(cluster):
    def program(model):
        for reentrant in (False, True):
            one = torch.ones((), requires_grad=True)
            checkpoint(lambda x: model(batch(0)) * x, one, use_reentrant=reentrant).backward()
            optim.SGD(model.parameters(), 0.5).step()
            with torch.inference_mode():
                result = model(batch(1)) + model.users.weight.sum() / 100
        return result

    assert_twins(cluster, program)


def test_tracing_is_refused_and_a_copy_can_be_traced(cluster):
    model = follow(Model(), cluster)
    with pytest.raises(rb.Error, match="is on the shards"):
        torch.jit.trace(model, batch(0))
    assert_close(torch.jit.trace(copy.deepcopy(model), batch(0))(batch(1)), model(batch(1)))


def test_an_exported_program_holds_the_rows(cluster, tmp_path):
    model = follow(Model(), cluster)
    torch.export.save(torch.export.export(model, (batch(0),)), tmp_path / "model.pt2")
    wanted = model(batch(1))
    cluster.close()
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(batch(1)), wanted)


def test_two_ranks_under_ddp_and_fsdp2(cramped, namespace):
    assert (
        run(*TORCHRUN, "-m", "tests.follow.ranks", namespace, shards=cramped[:2]).count("ok") == 2
    )
