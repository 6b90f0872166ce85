"""Lightning's Trainer, with its own checkpoints and with `SaveTables`."""

import shutil

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import rowbank as rb
from rowbank.lightning import SaveTables
from tests.models.test_programs import run
from tests.public import clicks
from tests.public.lightning_job import StopAndResume, module, trainer
from tests.public.twins import assert_close, built, values

pytestmark = pytest.mark.models


@pytest.mark.parametrize(
    ("apart", "package"),
    [(False, lightning.pytorch), (True, lightning.pytorch), (True, pytorch_lightning)],
    ids=["own checkpoint", "SaveTables", "SaveTables in pytorch_lightning"],
)
def test_one_process_stops_and_resumes(fresh, tmp_path, apart, package):
    StopAndResume(fresh, tmp_path, apart, package).check()


def test_two_ranks_stop_and_resume(cramped, namespace, tmp_path):
    output = run("-m", "tests.public.lightning_job", tmp_path, namespace, shards=cramped[:2])
    assert "rank 0 agrees" in output and "rank 1 agrees" in output


@pytest.mark.parametrize("weights_only", [False, True])
def test_tables_last_as_long_as_their_checkpoint(fresh, tmp_path, weights_only):
    first, second, tables = fresh(), fresh("second"), tmp_path / "tables"
    model = built(module, first)
    saving = ModelCheckpoint(tmp_path, save_last=True, save_weights_only=weights_only)
    trainer(3, [saving, SaveTables(first, tables)]).fit(model, clicks.loader())
    files = list(tmp_path.glob("*.ckpt"))
    assert len(files) == len(list(tables.iterdir())) == 2  # Six were saved.

    moved = shutil.move(tables, tmp_path / "moved")
    for file in files:
        assert file.stat().st_size < clicks.ROWS * clicks.WIDTH * 4
        other = built(module, second, seed=1, if_exists="reset")
        with pytest.raises(rb.CheckpointError, match="give SaveTables the folder"):
            trainer(1, [SaveTables(second, tables)]).validate(other, clicks.loader(), file)
        trainer(1, [SaveTables(second, moved)]).validate(other, clicks.loader(), file)
        assert_close(values(other), values(model))

    with pytest.raises(rb.CheckpointError, match="offload it"):
        trainer(1, [SaveTables(second, moved)]).validate(module(), clicks.loader(), files[0])
    with pytest.raises(RuntimeError, match="Missing key"):
        trainer(1).validate(other, clicks.loader(), files[0])


def test_a_fit_from_a_checkpoint_of_weights_starts_from_no_state(fresh, tmp_path):
    cluster, plain = fresh(), built(module)
    start, saving = values(plain), ModelCheckpoint(tmp_path, "weights", save_weights_only=True)
    trainer(1, [saving, SaveTables(cluster, tmp_path)]).fit(built(module, cluster), clicks.loader())
    model = built(module, cluster, seed=1)
    loading = trainer(1, [SaveTables(cluster, tmp_path)])
    loading.validate(model, clicks.loader(), tmp_path / "weights.ckpt")
    for each in (plain, plain, model):
        trainer(1).fit(each, clicks.loader())
    clicks.assert_same_model(model, plain, start, cluster)


def test_a_plain_models_checkpoint_resumes_under_the_callback(fresh, tmp_path):
    plain, cluster = built(module), fresh()
    start = values(plain)
    trainer(2, [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]).fit(plain, clicks.loader())
    model = built(module, cluster, seed=1)
    resuming = trainer(2, [SaveTables(cluster, tmp_path / "tables")])
    resuming.fit(model, clicks.loader(), ckpt_path=tmp_path / "epoch=0.ckpt")
    clicks.assert_same_model(model, plain, start, cluster)


def test_a_table_larger_than_memory_stops_and_resumes(fresh, tmp_path):
    def huge():
        model = module()
        model.net.users = torch.nn.Embedding(10**10, clicks.WIDTH, device="meta")
        return model

    def fit(name, epochs, seed=0, resume=None):
        cluster = fresh(name)
        model = built(huge, cluster, seed)
        callbacks = [ModelCheckpoint(tmp_path, name), SaveTables(cluster, tmp_path / "tables")]
        trainer(epochs, callbacks).fit(model, clicks.loader(), ckpt_path=resume)
        rows = [cluster.table(table).read(range(clicks.ROWS)) for table in cluster.tables()]
        return rows, values(model.net.head)

    stopped = fit("stopped", 1)
    resumed = fit("resumed", 2, seed=1, resume=tmp_path / "stopped.ckpt")
    torch.testing.assert_close(resumed, fit("unbroken", 2), rtol=0, atol=0)
    assert not any(map(torch.equal, stopped[0], resumed[0]))
