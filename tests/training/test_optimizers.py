"""The formulas through real shards, and the settings that drive them."""

from dataclasses import replace

import pytest
import torch
from torch.optim import lr_scheduler

import rowbank as rb
from rowbank import optim
from tests.training.twins import ROWS, Twin, collection, loss, pair, read, same, samples, steps

ADAM = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
OPTIMIZERS = [
    optim.SGD(0.1),
    optim.Adagrad(0.1),
    optim.RowWiseAdagrad(0.1, weight_decay=0.2),
    optim.RowWiseAdagrad(0.1, weight_decay=0.2, weight_decay_mode="decouple", max_norm=0.7),
    optim.Adam(**ADAM),
    optim.PartialRowWiseAdam(**ADAM),
    optim.LAMB(**ADAM),
    optim.PartialRowWiseLAMB(**ADAM),
    optim.LARS(0.5, momentum=0.8, eta=0.1, weight_decay=0.1),
    optim.FTRL(0.1, beta=1.0, l1=0.3, l2=0.2),
]
both_modes = pytest.mark.parametrize("fused", [True, False], ids=["fused", "stepped"])


def name_of(optimizer):
    return type(optimizer).__name__


@both_modes
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=name_of)
def test_formulas_on_spilled_rows_of_mixed_widths(connect, cramped, optimizer, fused):
    cluster = connect(cramped[:2])
    bags, twin = pair(cluster, optimizer, fused=fused)
    sparse = optim.SparseOptimizer(bags)
    for step in range(4):
        some = samples(step, 40)
        some += some[:5]
        loss(bags, some, variable=step % 2).backward()
        with torch.no_grad():  # Lookups do not count as steps.
            loss(bags, some)
        sparse.step()
        twin.train(some)
    assert all(table["cold_rows"] for table in cluster.stats()["tables"].values())
    twin.check(cluster)


@pytest.mark.parametrize(
    ("optimizer", "theirs"),
    [
        (optim.SGD(0.1), "EXACT_SGD"),
        (optim.Adagrad(0.1), "EXACT_ADAGRAD"),
        (optim.RowWiseAdagrad(0.1), "EXACT_ROWWISE_ADAGRAD"),
        (optim.RowWiseAdagrad(0.1, weight_decay=0.3), "EXACT_ROWWISE_ADAGRAD"),
        (
            optim.RowWiseAdagrad(0.1, weight_decay=0.3, weight_decay_mode="decouple"),
            "EXACT_ROWWISE_ADAGRAD",
        ),
        (optim.Adagrad(0.1, max_gradient=0.5), "EXACT_ADAGRAD"),
    ],
)
def test_matches_fbgemm(cluster, optimizer, theirs):
    import fbgemm_gpu.split_table_batched_embeddings_ops_training as fb

    options = {}
    if decay := getattr(optimizer, "weight_decay", 0):
        mode = fb.WeightDecayMode[optimizer.weight_decay_mode.upper()]
        options = {"weight_decay": decay, "weight_decay_mode": mode}
    if optimizer.max_gradient:
        options = {"gradient_clipping": True, "max_gradient": optimizer.max_gradient}
    # Two features, because FBGEMM's CPU path for a single one ignores weight decay.
    tbe = fb.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, 8, fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU)],
        feature_table_map=[0, 0],
        optimizer=fb.OptimType[theirs],
        learning_rate=optimizer.lr,
        **options,
    )
    bags = collection(cluster, optimizer, ["ab"])
    tbe.split_embedding_weights()[0].copy_(read(cluster)["ab"])
    for _ in range(5):
        ids, gradient = torch.randint(ROWS, (96,)), torch.randn(16, 16)
        bags(rb.JaggedBatch(["a", "b"], ids, [3] * 32)).values().backward(gradient)
        tbe(ids, torch.arange(33) * 3).backward(gradient)
    expected = tbe.split_embedding_weights()[0]
    torch.testing.assert_close(read(cluster)["ab"], expected, atol=1e-5, rtol=0)


@both_modes
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.ConstantLR(o, 1.0),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 3),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
        lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=8),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.2, step_size_up=2),
    ],
    ids=["constant", "warm-up", "cosine", "one-cycle", "cyclic"],
)
def test_adam_matches_adamw_under_a_schedule(cluster, schedule, fused):
    settings = {"lr": 0.05, "weight_decay": 0.1}
    remote = rb.Embedding(cluster, "t", 6, 20, optimizer=optim.Adam(**settings), fused=fused)
    local = torch.nn.Embedding.from_pretrained(cluster.table("t").read(range(20)), freeze=False)
    optimizers = optim.SparseOptimizer(remote), torch.optim.AdamW(local.parameters(), **settings)
    schedulers = list(map(schedule, optimizers))
    for _ in range(6):
        gradient = torch.randn(20, 6)
        for module, optimizer, scheduler in zip((remote, local), optimizers, schedulers):
            optimizer.zero_grad()
            module(torch.arange(20)).backward(gradient)
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(cluster.table("t").read(range(20)), local.weight, atol=1e-5, rtol=0)


def test_a_schedule_cycles_the_momentum_of_lars(cluster):
    bags, twin = pair(cluster, optim.LARS(eta=0.1, weight_decay=0.1))
    sparse = optim.SparseOptimizer(bags)
    scheduler, momenta = lr_scheduler.CyclicLR(sparse, 0.1, 0.5, step_size_up=2), set()
    for step in range(3):
        group = sparse.param_groups[0]
        twin.optimizer = replace(twin.optimizer, lr=group["lr"], momentum=group["momentum"])
        momenta.add(group["momentum"])
        loss(bags, samples(step)).backward()
        twin.train(samples(step))
        sparse.step()
        scheduler.step()
    assert len(momenta) == 3
    twin.check(cluster)


def test_a_later_optimizer_starts_a_schedule_of_its_own(cluster):
    bags, twin = pair(cluster, optim.SGD(1.0))
    lr_scheduler.LambdaLR(optim.SparseOptimizer(bags), lambda _: 0.5)
    later = optim.SparseOptimizer(bags)
    assert [(g["name"], g["lr"]) for g in later.param_groups] == [
        (name, 0.5) for name in ("ab", "c", "d")
    ]
    for group in later.param_groups:
        group["lr"] = torch.tensor(0.25)
    lr_scheduler.LambdaLR(later, lambda _: 0.5)
    twin.optimizer = optim.SGD(0.125)
    loss(bags, samples(0)).backward()
    twin.train(samples(0))
    twin.check(cluster)


def test_each_table_has_its_own_optimizer(cluster):
    tables = [
        rb.Table("own", 2, optimizer=optim.Adagrad(0.5), init=rb.init.Constant(0)),
        rb.Table("default", 2, init=rb.init.Constant(0)),
        rb.Table("frozen", 2, frozen=True, init=rb.init.Constant(0)),
    ]
    bags = rb.EmbeddingBagCollection(cluster, tables, optim.SGD(0.25))
    assert [group["name"] for group in optim.SparseOptimizer(bags).param_groups] == [
        "own",
        "default",
    ]
    names = [table.name for table in tables]
    bags.eval()(rb.JaggedBatch(names, [7] * 3, [1] * 3)).values().backward(torch.full((1, 6), 4.0))
    assert [cluster.table(name).read(7)[0] for name in names] == [-0.5, -1, 0]
    assert [cluster.table(name).step for name in names] == [1, 1, 0]
    with pytest.raises(rb.InvalidInput, match="frozen"):
        cluster.table("frozen").apply_gradients([7], [[1, 1]])


@both_modes
@pytest.mark.parametrize("variable", [False, True])
def test_elements_are_clipped_before_summing(cluster, fused, variable):
    bags, twin = pair(cluster, optim.SGD(0.1, max_gradient=0.3), fused=fused)
    some = samples(0) * 2
    loss(bags, some, variable).backward()
    optim.SparseOptimizer(bags).step()
    twin.train(some)
    twin.check(cluster)


def test_reset_optimizer_keeps_weights_and_restarts_state(connect, cramped):
    cluster = connect(cramped[:2])
    bags = collection(cluster, optim.Adagrad(0.1))
    sparse = optim.SparseOptimizer(bags)
    loss(bags, samples(0, 40)).backward()
    for new in optim.Adam(**ADAM), optim.Adam(**ADAM), optim.SGD(0.2):
        before, (step,) = read(cluster), steps(cluster)
        for name in before:
            cluster.table(name).reset_optimizer(new)
        assert same(read(cluster), before) and steps(cluster) == {step}
        assert sparse.param_groups[0]["lr"] == new.lr
        twin = Twin(cluster, new)
        loss(bags, samples(step, 40)).backward()
        twin.train(samples(step, 40))
        twin.t = step + 1
        twin.check(cluster)


def test_apply_gradients_is_one_step_on_the_sum(cluster):
    _, twin = pair(cluster, optim.Adam(**ADAM), names=["d"])
    for _ in range(2):
        ids, grads = torch.randint(10, (30,)), torch.randn(30, 12)
        cluster.table("d").apply_gradients(ids, grads)
        twin.rows["d"][ids].backward(grads.double())
        twin.touched["d"].update(ids.tolist())
        twin.step()
    with pytest.raises(rb.NonFiniteGradient):
        cluster.table("d").apply_gradients(ids, grads / 0)
    with pytest.raises(rb.InvalidInput, match="shape"):
        cluster.table("d").apply_gradients(ids, grads[:, :3])
    twin.check(cluster)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(-1), "lr of SGD"),
        (lambda: optim.SGD(float("nan")), "lr of SGD"),
        (lambda: optim.Adagrad(eps=0), "eps"),
        (lambda: optim.Adam(betas=(0.9, 1)), "below 1"),
        (lambda: optim.Adam(betas=0.9), "two numbers"),
        (lambda: optim.LARS(max_gradient=0), "max_gradient"),
        (lambda: optim.RowWiseAdagrad(weight_decay_mode="L2"), "'l2' or 'decouple'"),
        (lambda: optim.SparseOptimizer(torch.nn.Linear(1, 1)), "no rowbank table"),
        (lambda: optim.SparseOptimizer(torch.nn.Linear(1, 1).parameters()), "expected a model"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(rb.InvalidInput, match=message):
        make()


@both_modes
@pytest.mark.parametrize("lr", [-1, "fast", 1e39])
def test_a_bad_group_changes_nothing_and_can_be_mended(cluster, fused, lr):
    bags, twin = pair(cluster, fused=fused)
    sparse = optim.SparseOptimizer(bags)
    sparse.param_groups[1]["lr"] = lr
    with pytest.raises(rb.InvalidInput, match=r"table 'c'.*lr"):
        loss(bags, samples(0)).backward()
        sparse.step()
    sparse.param_groups[1]["lr"] = twin.optimizer.lr
    loss(bags, samples(1)).backward()
    sparse.step()
    twin.train(samples(1))
    twin.check(cluster)
    with pytest.raises(rb.InvalidInput, match="only rowbank tables"):
        sparse.add_param_group({"params": torch.nn.Linear(1, 1).parameters()})
