"""Weights that are stored quantized, given to the plugin as the contract's packed rows."""

import logging
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine import LLM, EngineError, SamplingParams
from engine.contract import PackedFormat, PackedRows, PackedValues

from support.gguf_files import save_llama
from support.models import save_tiny_model

K_QUANT = {"scale_type": "int8", "super_group_size": 128}
FORMATS = {
    "Q8_0": PackedFormat(codes="uint8", group_size=32, scale_type="float16"),
    "Q5_1": PackedFormat(codes="uint5", group_size=32, scale_type="float16", shift="offsets"),
    "Q4_K": PackedFormat(codes="uint4", group_size=32, shift="offsets", **K_QUANT),
    "Q6_K": PackedFormat(codes="uint6", group_size=16, **K_QUANT),
    "GPTQ": PackedFormat(
        codes="uint4", group_size=64, scale_type="bfloat16", shift="zero_points", permuted=True
    ),
    "MXFP4": PackedFormat(codes="e2m1", group_size=32, scale_type="e8m0"),
    "NVFP4": PackedFormat(codes="e2m1", group_size=16, scale_type="e4m3", super_group_size=128),
    "FP8": PackedFormat(codes="e4m3", group_size=128, scale_type="float32"),
}
STORED_BITS = {"Q8_0": 8.5, "Q5_1": 6, "Q4_K": 4.75, "Q6_K": 6.625, "MXFP4": 4.25, "FP8": 8.25}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
PROMPT = {"prompt_token_ids": [*range(3, 260, 7)]}
SCORED = SamplingParams(max_tokens=0, prompt_logprobs=0)


def random_values(format, rows, columns, rng):
    """Random weights of about 0.1, and what they dequantize to."""
    table = {"e2m1": E2M1, "e4m3": E4M3}.get(format.codes)
    count = 2 ** int(format.codes[-1]) if table is None else len(table)
    codes = rng.integers(count, size=(rows, columns), dtype=np.uint8)
    codes[(codes & 127 == 127) & (format.codes == "e4m3")] = 0  # NaN
    unit = {"e2m1": 2**-6, "e4m3": 2**-11}.get(format.codes, 1 / 8 / count)
    groups = rows, columns // format.group_size
    steps = [1, 2, 4] if format.scale_type == "e8m0" else [-3, 1, 2, 3]
    fields = {"scales": rng.choice(np.float32(steps), groups)}
    if format.shift == "offsets":
        fields["offsets"] = -fields["scales"] * (count // 2) + rng.choice(np.float32(steps), groups)
    for name in list(fields):
        if format.super_group_size:
            supers = rows, columns // format.super_group_size
            fields[f"super_{name}"] = np.full(supers, unit, np.float32)
            fields[f"super_{name}"][::3] *= 1.25
        else:
            fields[name] *= np.float32(unit)
    if format.shift == "zero_points":
        fields["zero_points"] = rng.integers(count // 2 - 2, count // 2 + 2, groups, np.uint8)
    order = rng.permutation(columns).astype(np.int32) if format.permuted else None
    values = PackedValues(format=format, codes=codes, input_order=order, **fields)

    def spread(array):
        return array.astype(np.float32).repeat(format.group_size, axis=1)

    levels = codes.astype(np.float32) if table is None else table[codes]
    if format.shift == "zero_points":
        levels -= spread(values.zero_points)
    elif format.shift == "symmetric" and table is None:
        levels -= count // 2
    weights = levels * spread(values.group_scales())
    if format.shift == "offsets":
        weights += spread(values.group_offsets())
    return values, weights if order is None else weights[:, np.argsort(order)]


def as_run(values):
    def read(start, stop):
        tables = {name: x for name, x in vars(values).items() if np.ndim(x) == 2}
        return replace(values, **{name: x[start:stop] for name, x in tables.items()})

    return PackedRows(format=values.format, rows=len(values.codes), read=read)


def stored(weight, formats, keep_packed, change=lambda values: values):
    """The weight in runs of uneven length, whose ends are not those of experts or panels."""
    rng = np.random.default_rng(zlib.crc32(weight.name.encode()))
    rows, columns = int(np.prod(weight.shape[:-1])), weight.shape[-1]
    ends = np.sort(rng.choice(range(1, rows), len(formats) - 1, replace=False))
    lengths = np.diff([0, *ends, rows]).tolist()
    made = [random_values(f, n, columns, rng) for f, n in zip(formats, lengths, strict=True)]
    if keep_packed:
        return replace(weight, read=None, packed=tuple(as_run(change(x)) for x, _ in made))
    dense = torch.from_numpy(np.concatenate([x for _, x in made])).reshape(weight.shape)
    return replace(weight, read=lambda: dense)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    dense = {"attention_bias": True, "tie_word_embeddings": True}
    return {
        "llama": save_tiny_model(tmp_path_factory.mktemp("llama"), **sizes, **dense),
        "mixtral": save_tiny_model(tmp_path_factory.mktemp("mixtral"), "mixtral", **sizes),
    }


@pytest.fixture
def store_as(tmp_path, monkeypatch):
    """Has the next start find every matrix but the routers in these formats."""
    from engine_native import _quantized
    from engine_native._graph import Role
    from engine_native._packing import Packer

    write = Packer.write
    monkeypatch.setattr(_quantized, "_SLICE_CODES", 128 * 64)

    def store(names, keep_packed=True, **options):
        def substitute(self, parameters, file):
            for parameter in parameters:
                if parameter.role is not Role.FLOATS and parameter.weight.shape[-2] > 8:
                    formats = [FORMATS[name] for name in names]
                    parameter.weight = stored(parameter.weight, formats, keep_packed, **options)
            return write(self, parameters, file)

        cache = tmp_path / f"{'-'.join(names)}-{keep_packed}"
        monkeypatch.setattr(Packer, "write", substitute)
        monkeypatch.setenv("ENGINE_CACHE_DIR", str(cache))
        return cache

    return store


def scores(model, others=(), **settings):
    with LLM(model, platform="native", max_model_len=64, **settings) as llm:
        result = llm.generate([*others, PROMPT], SCORED, use_tqdm=False)[-1]
    pairs = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
    return np.array([entry[token].logprob for entry, token in pairs])


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_size_and_its_values(models, store_as, name):
    from engine_native import _compile_cache

    store_as([name], keep_packed=False)
    expected = scores(models["llama"], dtype="float32")
    cache = store_as([name])
    assert scores(models["llama"], dtype="float32") == pytest.approx(expected, abs=1e-4)

    (entry,) = cache.glob("native/*/*")
    largest = max(
        x["end"] - x["start"] for x in _compile_cache.load(entry)[0]["parameters"] if len(x) > 2
    )
    assert largest * 8 / (2 * 256 * 128) <= 1.06 * STORED_BITS.get(name, 4.5)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_one_weight_may_mix_all_formats_on_each_instruction_set(models, store_as, family):
    from engine_native._kernels import supported_isas

    store_as(FORMATS, keep_packed=False)
    expected = scores(models[family], dtype="float32")
    store_as(FORMATS)
    for isa in supported_isas():
        found = scores(models[family], dtype="float32", platform_option={"isa": isa})
        assert found == pytest.approx(expected, abs=1e-4), isa


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_rounded_activations_are_near_said_so_and_each_requests_own(
    models, store_as, caplog, family
):
    store_as(FORMATS)
    exact = scores(models[family], dtype="float32")
    with caplog.at_level(logging.INFO, "engine"):
        alone = scores(models[family], dtype="float16")
    assert "Weights quantized as stored" in caplog.text and "rounded to int8" in caplog.text
    assert 2e-3 < np.median(np.abs(alone - exact)) < 0.05
    crowd = [{"prompt_token_ids": [seed] * 3 * seed} for seed in range(1, 9)]
    settings = {"max_num_batched_tokens": 23, "platform_option": {"threads": 3}}
    assert scores(models[family], crowd, dtype="float16", **settings).tolist() == alone.tolist()


@pytest.mark.parametrize(
    ("name", "quantization", "rounds_again"),
    [("Q8_0", "int4", True), ("Q8_0", "int8", False), ("Q4_K", "int4", False)],
)
def test_only_fewer_bits_round_again(tmp_path, name, quantization, rounds_again):
    save_llama(model := tmp_path / "model.gguf", [name])
    as_stored = scores(model, dtype="float32")
    asked = scores(model, dtype="float32", quantization=quantization)
    assert (asked != as_stored).any() == rounds_again


def test_an_input_order_that_points_outside_is_refused(models, store_as):
    store_as(["GPTQ"], change=lambda x: replace(x, input_order=x.input_order + 1))
    with pytest.raises(EngineError, match="is not a permutation"):
        scores(models["llama"])
