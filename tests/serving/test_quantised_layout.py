"""Which operators of torch and FBGEMM read an export's quantised rows."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

import rowbank as rb
from tests.checkpoints.support import contents

ROWS, DIM = 50, 16
IDS, OFFSETS = torch.arange(ROWS), torch.arange(ROWS + 1)


@pytest.fixture(params=["int8", "int4"])
def exported(request, cluster, tmp_path):
    """The type, the exported bytes, and the rows that rowbank reads them as."""
    rb.Embedding(cluster, "t", DIM, ROWS)
    cluster.table("t").write(IDS, torch.randn(ROWS, DIM))
    cluster.export(tmp_path, dtype=request.param)
    cluster.load(tmp_path, weights_only=True)
    return request.param, contents(tmp_path)["t"]["weights"], cluster.table("t").read(IDS)


def test_the_fused_rowwise_operators_take_them_as_they_are(exported):
    packing, packed, rows = exported
    if packing == "int8":
        unpacked = torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(packed)
        bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    else:
        unpacked = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, 4)
        bag = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets
    torch.testing.assert_close(unpacked, rows)
    torch.testing.assert_close(bag(packed, IDS, OFFSETS[:-1]), rows)


def test_fbgemms_inference_tables_need_an_fp16_scale_and_bias_first(exported):
    packing, packed, rows = exported

    def looked_up(stored):
        spec = ("t", ROWS, DIM, SparseType(packing), EmbeddingLocation.HOST)
        tables = IntNBitTableBatchedEmbeddingBagsCodegen(
            [spec], device="cpu", output_dtype=SparseType.FP32
        )
        tables.initialize_weights()
        ((whole, _),) = tables.split_embedding_weights(split_scale_shifts=False)
        whole.copy_(stored[:, : whole.shape[1]])
        return tables(IDS.int(), OFFSETS.int())

    if packing == "int8":
        levels, ends = packed[:, :DIM], packed[:, DIM:].contiguous().view(torch.float32).half()
        rows = levels * ends[:, :1].float() + ends[:, 1:].float()
    else:
        levels, ends = packed[:, :-4], packed[:, -4:]
    torch.testing.assert_close(looked_up(torch.hstack([ends.view(torch.uint8), levels])), rows)
    assert not torch.allclose(looked_up(packed), rows, atol=1)
