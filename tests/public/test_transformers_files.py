"""`from_pretrained` and `save_pretrained` of rowbank.transformers."""

import json
import shutil

import fsspec
import pytest
import safetensors.torch
import torch
import transformers as hf

import rowbank as rb
import rowbank.transformers as rbt
from rowbank.parameters import is_remote, table
from rowbank.transformers import saving
from tests.models.test_programs import run
from tests.public.test_transformers import WORDS, bart, bert, gpt2, llama, words
from tests.public.twins import adamw, assert_close, built, train, values

pytestmark = pytest.mark.models

NGRAMS = "model.layers.0.ple.ple_embedding.ngram_embedding"


def qwen():
    """Its files have the n-gram table in 12 pieces, of which the last is short."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    heads |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
    heads |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    config = hf.Qwen4ExpTextConfig(
        vocab_size=WORDS,
        hidden_size=16,
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        shared_expert_intermediate_size=8,
        hc_lowrank=4,
        ple_layer_ids=[1],
        heads_per_ngram=2,
        ngram_vocab_size_base=100,
        split_ngram_parts=12,
        eos_token_id=2,
        use_cache=False,
        **heads,
        **experts,
    )
    return hf.Qwen4ExpForCausalLM(config)


def saved(build, folder, **options):
    (plain := built(build)).save_pretrained(folder, **options)
    return plain.eval()


def stored(folder):
    files = (safetensors.torch.load_file(file) for file in folder.glob("*.safetensors"))
    return {key: tensor for file in files for key, tensor in file.items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def never_whole(monkeypatch):
    """As if every table were over the limit on fetching one whole, though a few rows are not."""
    monkeypatch.setattr(table, "MAX_WHOLE_BYTES", 4096)


@pytest.mark.parametrize("build", [gpt2, bert, llama, bart, qwen])
def test_a_model_comes_in_trains_and_goes_out(fresh, tmp_path, build):
    plain = saved(build, tmp_path / "in", max_shard_size="10KB")
    model, report = rbt.from_pretrained(
        type(plain), tmp_path / "in", fresh(), output_loading_info=True
    )
    assert not any(report.values()) and is_remote(model.get_input_embeddings().weight)
    assert len(list(model.parameters())) == len(list(plain.parameters()))  # The same are tied.
    assert_same(values(model), values(plain))
    rbt.save_pretrained(model, tmp_path / "same", max_shard_size="10KB")
    assert_same(stored(tmp_path / "same"), stored(tmp_path / "in"))

    for twin in (model, plain):
        train(twin, words, adamw(twin.parameters()), range(3))
    rbt.save_pretrained(model, tmp_path / "same")
    loaded, report = type(plain).from_pretrained(tmp_path / "same", output_loading_info=True)
    assert not any(report.values())
    assert_same(values(loaded), values(model))
    assert_close(values(loaded), values(plain))
    assert stored(tmp_path / "same").keys() == stored(tmp_path / "in").keys()


def test_a_folder_loads_without_rowbank(fresh, tmp_path, never_whole):
    saved(qwen, tmp_path / "in")
    model = rbt.from_pretrained(
        hf.AutoModelForCausalLM, tmp_path / "in", fresh(), include="*ngram*"
    )
    assert [key for key, own in model.named_parameters() if is_remote(own)] == [f"{NGRAMS}.weight"]
    train(model, words, adamw(model.parameters()), range(2))
    rbt.save_pretrained(model, tmp_path / "out")
    assert sum(".shard_" in key for key in stored(tmp_path / "out")) == 12
    script = (
        "import sys, torch, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "torch.save(model(torch.arange(40)[None]).logits, sys.argv[2])\n"
        "assert 'rowbank' not in sys.modules"
    )
    run("-c", script, tmp_path / "out", tmp_path / "logits.pt")
    assert_same(torch.load(tmp_path / "logits.pt"), model(torch.arange(40)[None]).logits)


def test_the_arguments_of_offload_and_of_transformers(fresh, tmp_path):
    saved(bert, tmp_path / "sub", variant="other")
    options = {"dtype": torch.bfloat16, "variant": "other", "subfolder": "sub"}
    chosen = {"exclude": "*token_type*", "overrides": {"*word*": {"name": "words"}}}
    model = rbt.from_pretrained(hf.AutoModel, tmp_path, cluster := fresh(), **chosen, **options)
    assert cluster.tables() == ["embeddings.position_embeddings", "words"]
    assert cluster.table("words").config.dtype == torch.bfloat16
    twins = [
        values(own.embeddings) for own in (model, hf.AutoModel.from_pretrained(tmp_path, **options))
    ]
    assert_same(*twins)


def test_a_base_model_gets_a_tied_head(fresh, tmp_path):
    base = saved(lambda: gpt2().transformer, tmp_path)
    model = rbt.from_pretrained(hf.GPT2LMHeadModel, tmp_path, fresh())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(values(model.transformer), values(base))


def test_a_name_on_the_hub(fresh, tmp_path):
    """The cache is laid out as after a download, with links to the files."""
    plain, commit = saved(llama, tmp_path / "in", max_shard_size="10KB"), "a" * 40
    repository = tmp_path / "cache/models--someone--tiny"
    for folder in ("refs", "blobs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for at, file in enumerate(sorted((tmp_path / "in").iterdir())):
        blob = file.rename(repository / "blobs" / str(at))
        (repository / "snapshots" / commit / file.name).symlink_to(blob)
    cache = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    model = rbt.from_pretrained(hf.AutoModelForCausalLM, "someone/tiny", fresh(), **cache)
    assert_same(values(model), values(plain))


@pytest.mark.parametrize("build", [gpt2, qwen])
def test_urls(fresh, tmp_path, namespace, build):
    plain, store = saved(build, tmp_path / "in"), fsspec.filesystem("memory")
    store.put(str(tmp_path / "in"), f"/{namespace}", recursive=True)
    model = rbt.from_pretrained(type(plain), url := f"memory://{namespace}", fresh())
    assert model.name_or_path == url
    assert_same(values(model), values(plain))
    train(model, words, adamw(model.parameters()), range(1))
    rbt.save_pretrained(model, url)
    assert_same(values(rbt.from_pretrained(type(plain), url, fresh("second"))), values(model))
    store.get(f"/{namespace}", str(tmp_path / "out"), recursive=True)
    store.rm(f"/{namespace}", recursive=True)
    assert_same(values(type(plain).from_pretrained(tmp_path / "out")), values(model))


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_table_in_fp8(fresh, tmp_path, is_declared):
    saved(qwen, tmp_path)
    tensors = stored(tmp_path)
    pieces = [f"{NGRAMS}.shard_{at}.weight" for at in range(12)]
    tensors |= {key: (tensors[key] * 1000).to(torch.float8_e4m3fn) for key in pieces}
    tensors[f"{NGRAMS}.weight_scale"] = scale = torch.tensor([0.001])
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    if is_declared:
        config = json.loads((tmp_path / "config.json").read_text())
        config["quantization_config"] = {
            "quant_method": "fp8",
            "modules_to_convert": ["ngram_embedding"],
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
    model, report = rbt.from_pretrained(
        hf.AutoModelForCausalLM, tmp_path, fresh(), include="*ngram*", output_loading_info=True
    )
    expected = torch.cat([tensors[key].float() for key in pieces]) * scale
    assert_same(model.get_submodule(NGRAMS)(torch.arange(len(expected))), expected)
    assert not any(report.values())
    rbt.save_pretrained(model, tmp_path / "out")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(values(loaded), values(model))


def test_stored_rows_are_guarded(fresh, tmp_path):
    plain, cluster = saved(llama, tmp_path), fresh()
    rbt.from_pretrained(type(plain), tmp_path, cluster)
    model = rbt.from_pretrained(type(plain), tmp_path, cluster)
    train(model, words, adamw(model.parameters()), range(1))
    model = rbt.from_pretrained(type(plain), tmp_path, cluster)
    with pytest.raises(rb.InvalidInput, match="stored with other rows"):
        rbt.save_pretrained(model, tmp_path)
    model = rbt.from_pretrained(type(plain), tmp_path, cluster, if_exists="reset")
    assert_same(values(model), values(plain))


def test_what_cannot_be_loaded_changes_nothing(fresh, tmp_path, never_whole):
    cluster, original = fresh(), hf.PreTrainedModel._load_pretrained_model
    saved(gpt2, tmp_path / "gpt2")
    plain = saved(llama, tmp_path / "llama")

    def refused(folder, words, kind=rb.InvalidInput, **options):
        with pytest.raises(kind, match=words):
            rbt.from_pretrained(hf.AutoModelForCausalLM, tmp_path / folder, cluster, **options)
        assert cluster.tables() == [] and hf.PreTrainedModel._load_pretrained_model is original

    refused("gpt2", r"'lm_head' is tied to it.*exclude=\['transformer.wte'\]")
    refused("llama", "matches none of the tables", include="nothing")
    refused("llama", r"shape \[301, 16\], and .* has \[300, 16\]", vocab_size=301)
    shutil.copytree(tmp_path / "llama", tmp_path / "pickled")
    (tmp_path / "pickled/model.safetensors").unlink()
    torch.save(plain.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    refused("pickled", "not in safetensors files")
    plain.model.embed_tokens.weight.data[299, 3] = torch.nan
    plain.save_pretrained(tmp_path / "llama")
    refused("llama", "row 299")
    file = tmp_path / "llama/model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    refused("llama", "cut short", rb.CheckpointError)


def test_tied_weights_that_differ_are_refused(fresh, tmp_path):
    saved(llama, tmp_path)
    with pytest.raises(rb.InvalidInput, match="values differ; pass tie_word_embeddings=False"):
        rbt.from_pretrained(hf.LlamaForCausalLM, tmp_path, fresh(), tie_word_embeddings=True)


def test_a_failed_save_leaves_the_earlier_model(fresh, tmp_path, monkeypatch):
    model = built(bert, fresh())
    rbt.save_pretrained(model, tmp_path)
    before, names, written = values(model), sorted(tmp_path.iterdir()), []
    train(model, words, adamw(model.parameters()), range(1))

    def fill_the_disk(path, tensors, write=saving.write_tensors):
        written.append(write(path, tensors))
        if len(written) == 2:
            raise OSError("No space left on device")

    monkeypatch.setattr(saving, "write_tensors", fill_the_disk)
    with pytest.raises(rb.CheckpointError, match="No space left"):
        rbt.save_pretrained(model, tmp_path)
    assert sorted(tmp_path.iterdir()) == names
    assert_same(values(hf.BertForMaskedLM.from_pretrained(tmp_path)), before)


def test_open_ids_cannot_be_saved(fresh, tmp_path):
    model = built(llama, fresh(), overrides={"*": {"num_embeddings": None}})
    with pytest.raises(rb.InvalidInput, match="'model.embed_tokens' has open ids"):
        rbt.save_pretrained(model, tmp_path)
    assert list(tmp_path.iterdir()) == []
