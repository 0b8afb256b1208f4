"""Pooling and LoRA from the front to the ranks: `LLM`, batch files, replicas and planning."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from engine import (
    LLM,
    AsyncLLM,
    ConfigError,
    EngineError,
    LoRARequest,
    PoolingParams,
    RequestError,
    SamplingParams,
)
from engine._settings import Settings
from engine.cli import main
from engine.contract import Bucket, Feature, Unsupported
from engine.cpu import CpuPlatform
from engine.platforms.host import this_host
from engine.platforms.selection import select_platform
from engine.runtime.startup.model_reader import ModelReader
from engine.runtime.startup.platform_choice import first_that_runs

from support.adapters import save_adapter
from support.models import load_reference
from support.pooling import POSITIONS, TEXTS, mean_embeddings, save_embedder

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def llm(embedder):
    with LLM(embedder, platform="cpu", max_num_batched_tokens=16) as llm:
        yield llm


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """Two folders, and the greedy tokens after `[5, 6, 7]` of each and then of the base."""
    import torch

    base, folders = load_reference(tiny_model), [tmp_path_factory.mktemp(name) for name in "ab"]
    models = [*(save_adapter(f, base, seed=seed) for seed, f in enumerate(folders)), base]
    tokens = [[5, 6, 7] for _ in models]
    for own, model in zip(tokens, models, strict=True):
        for _ in range(GREEDY.max_tokens):
            own.append(int(model(torch.tensor([own])).logits[0, -1].argmax()))
    assert len(set(map(tuple, tokens))) == 3
    return folders, [own[3:] for own in tokens]


def vectors(results):
    return np.array([result.outputs.embedding for result in results])


def test_embed_and_score_give_vllms_shapes(llm, embedder):
    expected, results = mean_embeddings(embedder, TEXTS), llm.embed(TEXTS)
    np.testing.assert_allclose(vectors(results), expected, atol=1e-5)
    first = results[0]
    assert first.finished and first.outputs.hidden_size == 64 and len(first.prompt_token_ids) == 6
    assert llm.embed([]) == []

    given = [{"prompt_token_ids": first.prompt_token_ids}, {"prompt": TEXTS[1], "cache_salt": "s"}]
    short, whole = llm.embed(given, pooling_params=[PoolingParams(dimensions=8), PoolingParams()])
    cut = expected[0, :8] / np.linalg.norm(expected[0, :8])
    np.testing.assert_allclose(short.outputs.embedding, cut, atol=1e-5)
    np.testing.assert_allclose(whole.outputs.embedding, expected[1], atol=1e-5)

    scores = [result.outputs.score for result in llm.score(TEXTS[0], TEXTS)]
    np.testing.assert_allclose(scores, expected @ expected[0], atol=1e-5)
    (kept,) = llm.embed("a " * 999, tokenization_kwargs={"truncate_prompt_tokens": -1})
    assert len(kept.prompt_token_ids) == POSITIONS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a"), "generates no text. Embed with it"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "generates no text"),
        (lambda llm: llm.embed("a", pooling_params=GREEDY), "must be a PoolingParams"),
        (lambda llm: llm.embed("a", tokenization_kwargs={"padding": True}), "has padding"),
        (lambda llm: llm.embed({"prompt": "a", "multi_modal_data": {}}), "'multi_modal_data'"),
        (lambda llm: llm.embed("a", lora_request="./sql"), "must be a LoRARequest"),
        (lambda llm: llm.embed("a", lora_request=LoRARequest("a", 1, "b")), "--enable-lora"),
    ],
)
def test_a_wrong_call_is_refused(llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(llm)


def test_a_model_that_generates_says_how_to_pool(tiny_llm):
    with pytest.raises(RequestError, match="--runner pooling"):
        tiny_llm.embed("a")


def test_an_input_that_overflows_fails_alone(tmp_path):
    folder = save_embedder(tmp_path)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    tensors["embeddings.word_embeddings.weight"][9] = float("nan")
    save_file(tensors, tmp_path / "model.safetensors")
    with LLM(folder, platform="cpu") as llm:
        with pytest.raises(EngineError, match="NaN or infinite"):
            llm.embed({"prompt_token_ids": [8, 9]})
        assert np.isfinite(vectors(llm.embed({"prompt_token_ids": [8]}))).all()


def test_each_prompt_has_its_adapter_with_one_slot_for_all(tiny_model, adapters):
    folders, expected = adapters
    requests = [*(LoRARequest("same", 1, folder) for folder in folders), None]
    prompt = {"prompt_token_ids": [5, 6, 7]}

    async def stream(llm, request):
        results = llm.generate(prompt, GREEDY, "id", lora_request=request)
        return [result async for result in results][-1].outputs[0].token_ids

    async def all_streams(llm):
        return await asyncio.gather(*(stream(llm, request) for request in requests * 2))

    llm = AsyncLLM(tiny_model, platform="cpu", enable_lora=True, distributed_executor_backend="uni")
    try:
        assert asyncio.run(all_streams(llm)) == expected * 2
    finally:
        llm.shutdown()


def test_a_batch_file_chooses_by_model(tiny_model, adapters, tmp_path):
    (first, second), expected = adapters
    lines = [{"prompt_token_ids": [5, 6, 7], "ignore_eos": True, "model": m} for m in "abc"]
    lines.append(lines[0] | {"model": str(tiny_model)})
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    flags = f"--platform cpu --temperature 0 --max-tokens 8 --input {source} --output {target}"
    flags += f" --enable-lora --lora-modules a={first} b={second}"
    assert main(["generate", str(tiny_model), *flags.split()]) == 1
    results = sorted(map(json.loads, target.read_text().splitlines()), key=lambda r: r["line"])
    assert "'c' does not exist here" in results.pop(2)["error"]
    assert [result["outputs"][0]["token_ids"] for result in results] == expected


@pytest.mark.slow
def test_replicas_pool_and_load_adapters(embedder, tiny_model, adapters):
    options = {"platform": "cpu", "data_parallel_size": 2}
    with LLM(embedder, **options) as llm:
        found = vectors(llm.embed(TEXTS * 2))
    np.testing.assert_allclose(found, mean_embeddings(embedder, TEXTS * 2), atol=1e-5)
    folders, expected = adapters
    requests = [*(LoRARequest("a", 1, folder) for folder in folders), None] * 2
    with LLM(tiny_model, enable_lora=True, **options) as llm:
        results = llm.generate([{"prompt_token_ids": [5, 6, 7]}] * 6, GREEDY, lora_request=requests)
    assert [result.outputs[0].token_ids for result in results] == expected * 2


def chosen(model, changes, alternatives=False, **flags):
    """On a platform that is `cpu` but for these changes to its capabilities."""

    class Changed(CpuPlatform):
        def capabilities(self, *arguments):
            usual = super().capabilities(*arguments)
            return replace(usual, **changes(usual))

    settings, cpu = Settings(model=str(model), **flags), select_platform(this_host(), "cpu", False)
    selection = replace(cpu, name="other", platform=Changed(), alternatives=(cpu,) * alternatives)
    definition, _ = ModelReader(settings, {}, lambda: None).definition()
    return first_that_runs(settings, selection, definition)


@pytest.mark.parametrize(
    "lacking", [Feature.POOLING, Feature.BIDIRECTIONAL_ATTENTION, Feature.LORA]
)
def test_a_platform_that_lacks_a_feature_is_refused_by_name_or_passed_over(
    embedder, tiny_model, lacking
):
    model, flags = (tiny_model, {"enable_lora": True}) if lacking == "lora" else (embedder, {})

    def without(usual):
        return {"features": usual.features - {lacking}}

    with pytest.raises(Unsupported, match=f"The platform other .* {lacking}"):
        chosen(model, without, **flags)
    assert chosen(model, without, alternatives=True, **flags).selection.name == "cpu"


@pytest.mark.parametrize(("query_len", "logit_rows"), [(32, 64), (64, 32)])
def test_static_buckets_must_take_a_whole_input(embedder, query_len, logit_rows):
    bucket = Bucket(sequences=1, query_len=query_len, context_len=64, logit_rows=logit_rows)
    static = {"static_shapes": True, "buckets": (bucket,)}
    with pytest.raises(Unsupported, match="takes 64 tokens at once"):
        chosen(embedder, lambda _: static)
    assert chosen(embedder, lambda _: static, max_model_len=32).config.max_model_len == 32


def estimate(capsys, model, *flags):
    main(["doctor", str(model), "--platform", "cpu", "--dtype", "float32", "--json", *flags])
    return json.loads(capsys.readouterr().out)["model"]["estimate"]


def test_an_encoders_cache_holds_two_steps_and_adapters_slots_are_counted(
    embedder, tiny_model, capsys
):
    figures = estimate(capsys, embedder, "--max-num-batched-tokens=128", "--max-num-seqs=8")
    assert 2 * 128 < figures["cache_tokens"] <= 8 * POSITIONS
    assert estimate(capsys, embedder)["cache_tokens"] < 256 * POSITIONS

    parameters = load_reference(tiny_model).named_parameters(remove_duplicate=False)
    width = sum(sum(p.shape) for name, p in parameters if p.ndim == 2 and "embed" not in name)
    flags = "--enable-lora", "--max-loras=3", "--max-lora-rank=8"
    sizes = [estimate(capsys, tiny_model, *own)["weight_bytes"] for own in ((), flags)]
    assert sizes[1] - sizes[0] == 3 * 8 * width * 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_modules": ["a=b"]}, "needs --enable-lora"),
        ({"enable_lora": True, "lora_modules": "a=b"}, "a list of strings"),
        ({"allowed_media_domains": "localhost"}, "a list of strings"),
        ({"max_loras": 4, "max_cpu_loras": 2}, "at least --max-loras"),
        ({"mm_processor_cache_gb": float("nan")}, "at least 0"),
        ({"pooler_config": "MEAN"}, "a JSON object"),
    ],
)
def test_wrong_settings_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        Settings(model="any", **flags)
