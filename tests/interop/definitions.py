"""Small definitions in the format of flashinfer-bench and SOL-ExecBench, written for these tests."""


def definition(name, axes, inputs, outputs, reference, **more):
    """An axis is a number, None for a variable one, or an expression. A tensor is its type and then its axes."""

    def axis(value):
        if isinstance(value, str):
            return {"type": "expr", "expression": value}
        return {"type": "var"} if value is None else {"type": "const", "value": value}

    def tensors(described):
        return {key: {"dtype": text.split()[0], "shape": text.split()[1:] or None} for key, text in described.items()}

    parts = {
        "axes": {key: axis(value) for key, value in axes.items()},
        "inputs": tensors(inputs),
        "outputs": tensors(outputs),
    }
    return {"name": name, "op_type": "test", **parts, "reference": reference, **more}


SCALE = definition(
    "scale_rows_h16",
    {"rows": None, "width": 16},
    {"x": "bfloat16 rows width", "gain": "float32 width", "eps": "float32"},
    {"y": "bfloat16 rows width"},
    "import torch\n\n@torch.no_grad()\ndef run(x, gain, eps):\n    return (x.float() * gain + eps).to(x.dtype)\n",
)
PAGED = definition(
    "paged_sum",
    {"batch_size": None, "total_q": None, "num_kv_indices": None, "num_pages": None, "len_indptr": None, "page_size": 4},
    {
        "q": "float16 total_q page_size", "cache": "float16 num_pages page_size", "qo_indptr": "int32 len_indptr",
        "kv_indptr": "int32 len_indptr", "kv_indices": "int32 num_kv_indices", "kv_last_page_len": "int32 batch_size",
    },
    {"out": "float16 total_q page_size"},
    "def run(q, cache, qo_indptr, kv_indptr, kv_indices, kv_last_page_len):\n    return q + cache[kv_indices].sum(0)\n",
    constraints=["total_q == qo_indptr[-1].item()", "num_kv_indices == kv_indptr[-1].item()", "num_pages > 2"],
)  # fmt: skip
