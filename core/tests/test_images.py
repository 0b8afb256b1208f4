"""Images through the server and through `LLM`."""

import asyncio
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from engine import LLM, AsyncLLM, ConfigError, EngineError, RequestError, SamplingParams
from engine.models.towers.tower import Tower
from engine.runtime.images import setup
from engine.runtime.images.child import ImageWorker

from support.in_process import serving
from support.models import load_reference
from support.plugins import cpu_variant, install_plugin
from support.servers import running_server, wait_until
from support.vision import FIRST_ID, data_url, drawn, save_vision_model, without_image_process

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
IMAGE_TOKENS = 32


def part(seed):
    return {"type": "image_url", "image_url": {"url": data_url(drawn(30, 18, seed))}}


def user(*content):
    return {"role": "user", "content": list(content)}


def prompt(image, text=PLACEHOLDER):
    return {"prompt": text, "multi_modal_data": {"image": image}}


def started(model, **flags):
    return LLM(model, platform=flags.pop("platform", "cpu"), kv_cache_memory_bytes=2**20, **flags)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")


@pytest.fixture(scope="module")
def llm(model):
    with without_image_process():
        made = started(model, limit_mm_per_prompt={"image": 20, "video": 0})
    with made:
        yield made


@pytest.fixture(scope="module")
def post(model):
    with ExitStack() as stack:
        with without_image_process():
            url = stack.enter_context(serving(model, "tiny", "key")).url
        client = httpx.Client(base_url=url, headers={"x-api-key": "key"}, timeout=120)
        http = stack.enter_context(client)
        yield lambda route, **body: http.post(route, json={"temperature": 0, **body})


@pytest.fixture
def encodings():
    with patch.object(Tower, "features", autospec=True, side_effect=Tower.features) as spy:
        yield spy


def test_every_route_sees_the_same_image(post):
    url = part(1)["image_url"]["url"]
    block = {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}
    chat = post("/v1/chat/completions", messages=[user(part(1))], max_tokens=8).json()
    item = user({"type": "input_image", "image_url": url, "detail": "auto"})
    response = post("/v1/responses", input=[item], max_output_tokens=8).json()
    message = post("/v1/messages", messages=[user(block)], max_tokens=8).json()
    text = chat["choices"][0]["message"]["content"]
    assert text == response["output"][0]["content"][0]["text"] == message["content"][0]["text"]
    # The prefix cache would not serve another image.
    cached = response["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached == message["usage"]["cache_read_input_tokens"] >= IMAGE_TOKENS
    counted = post("/v1/messages/count_tokens", messages=[user(block)]).json()["input_tokens"]
    tokens = post("/tokenize", messages=[user(part(1))]).json()["tokens"]
    assert counted == len(tokens) == chat["usage"]["prompt_tokens"]
    assert tokens.count(FIRST_ID) == IMAGE_TOKENS


def test_a_tool_may_answer_with_an_image(post):
    image = {"type": "image", "source": {"type": "url", "url": part(1)["image_url"]["url"]}}
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {"at": PLACEHOLDER}}
    counts = [
        post(
            "/v1/messages/count_tokens",
            messages=[
                {"role": "user", "content": "Look."},
                {"role": "assistant", "content": [call]},
                user({"type": "tool_result", "tool_use_id": "1", "content": [image] * count}),
            ],
        ).json()["input_tokens"]
        for count in (1, 2)
    ]
    assert counts[1] - counts[0] == IMAGE_TOKENS + 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": [user({"type": "input_image", "file_id": "a"})]}, "stores no files"),
        ({"messages": [user({"type": "image", "image": [1]})]}, "needs"),
        ({"messages": [user({"type": "video_url", "video_url": {}})]}, "not implemented"),
        ({"messages": [user({"type": "image_url", "image_url": "data:;base64,"})]}, "format"),
        ({"messages": [user(part(1))], "mm_processor_kwargs": {"a": 1}}, "for one request"),
        ({"messages": [user(part(1))], "truncate_prompt_tokens": 9}, "truncate_prompt_tokens"),
        ({"messages": [user(*[part(1)] * 17)]}, "maximum context length"),
    ],
)
def test_a_bad_request_gets_a_400(post, body, cause):
    answer = post("/v1/chat/completions", **body)
    assert (answer.status_code, cause in answer.json()["error"]["message"]) == (400, True)


def test_text_that_spells_a_placeholder_stays_text(llm):
    messages = [{"role": role, "content": PLACEHOLDER} for role in ("system", "user", "assistant")]
    last = user("<|image_", part(1), "<|image_", "pad|>")
    with_image, without = llm.chat([[*messages, last], messages], GREEDY, use_tqdm=False)
    assert with_image.prompt_token_ids.count(FIRST_ID) == IMAGE_TOKENS
    assert len(without.outputs[0].token_ids) == 4


def test_a_prompt_may_be_text_or_ids_and_an_image_any_of_its_forms(llm):
    image, ids = drawn(30, 18, 3), llm.get_tokenizer().encode(PLACEHOLDER)
    as_ids = {"prompt_token_ids": ids, "multi_modal_data": {"image": [image]}}
    results = llm.generate([prompt(image), prompt(data_url(image)), as_ids], GREEDY, use_tqdm=False)
    scores = [result.outputs[0].cumulative_logprob for result in results]
    assert scores == pytest.approx([scores[0]] * 3, abs=1e-3)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (prompt(drawn(8, 8), "No place."), "0 placeholders for 1 images"),
        (prompt(["not read"] * 21), "--limit-mm-per-prompt"),
        (prompt(drawn(900, 1)), "900x1 pixels"),
        ({"prompt": "Hi", "multi_modal_data": {"audio": b""}}, "only images"),
    ],
)
def test_a_bad_prompt_is_refused(llm, given, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate(given, GREEDY, use_tqdm=False)


def test_an_image_is_encoded_once_for_all_choices_and_turns(llm, encodings):
    first = [user(part(4))]
    llm.chat(first, SamplingParams(n=3, max_tokens=1), use_tqdm=False)
    later = [*first, {"role": "assistant", "content": "Noise."}, user("And", part(4))]
    (result,) = llm.chat(later, GREEDY, use_tqdm=False)
    assert (encodings.call_count, result.num_cached_tokens >= IMAGE_TOKENS) == (1, True)


def test_text_goes_on_while_an_image_is_encoded(post, encodings):
    began, release, features = threading.Event(), threading.Event(), encodings.side_effect
    encodings.side_effect = lambda *given: (began.set(), release.wait(60), features(*given))[-1]
    with ThreadPoolExecutor() as pool:
        seeing = pool.submit(post, "/v1/chat/completions", messages=[user(part(5))], max_tokens=1)
        assert began.wait(60)
        text = post("/v1/completions", prompt="Hi", max_tokens=4)
        assert (text.status_code, seeing.done()) == (200, False)
        release.set()
        assert seeing.result().status_code == 200


@pytest.mark.parametrize(
    ("route", "count", "padding"),
    [
        ("/v1/chat/completions", 41, 0),  # More than the pool has threads.
        ("/v1/chat/completions", 1, 70_000),  # Large bodies take turns.
        ("/v1/responses", 1, 70_000),
        ("/v1/messages", 1, 70_000),
        ("/tokenize", 1, 70_000),
    ],
)
def test_text_goes_on_while_images_are_read(post, route, count, padding):
    began, release = threading.Event(), threading.Event()

    def layout(*_):
        began.set()
        release.wait(30)
        raise RequestError("It is damaged.")

    def ask(*content):
        if route == "/v1/messages":
            content = [{"type": "tool_result", "tool_use_id": "1", "content": content}]
        field = "input" if route == "/v1/responses" else "messages"
        return post(route, **{field: [user(*content)]}, max_tokens=1, user="x" * padding)

    with patch.object(ImageWorker, "layout", layout), ThreadPoolExecutor(count) as pool:
        seeing = [pool.submit(ask, part(7)) for _ in range(count)]
        assert began.wait(60)
        texts = {ask({"type": "text", "text": "Hi"}).status_code for _ in range(min(count, 5))}
        assert (texts, any(future.done() for future in seeing)) == ({200}, False)
        release.set()
        assert all("It is damaged" in future.result().text for future in seeing)


def test_async_text_goes_on_while_images_are_read(model):
    release, layout = threading.Event(), ImageWorker.layout
    with without_image_process():
        llm = AsyncLLM(
            model, platform="cpu", kv_cache_memory_bytes=2**20, distributed_executor_backend="uni"
        )

    async def ask(given):
        return [result async for result in llm.generate(given, GREEDY, "id")][-1].finished

    async def run():
        # More than asyncio's own pool has threads.
        seeing = [asyncio.create_task(ask(prompt(drawn(8, 8)))) for _ in range(33)]
        try:
            assert await asyncio.wait_for(asyncio.create_task(ask("Hi")), 30)
        finally:
            release.set()
        assert all(await asyncio.gather(*seeing))

    with patch.object(ImageWorker, "layout", lambda *given: release.wait(60) and layout(*given)):
        asyncio.run(run())
    llm.shutdown()


def test_a_tower_that_fails_ends_one_request(post, encodings):
    encodings.side_effect = EngineError("No memory.")
    failed = post("/v1/chat/completions", messages=[user(part(6))], max_tokens=1)
    assert (failed.status_code, "No memory." in failed.text) == (500, True)
    assert post("/v1/completions", prompt="Hi", max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"language_model_only": True}, "--language-model-only"),
        ({"limit_mm_per_prompt": {"image": 0}}, "--limit-mm-per-prompt"),
        ({"platform": "blind"}, "the platform lacks input_embeddings"),
        ({}, "pip install pillow"),
    ],
)
def test_a_model_that_cannot_see_says_why_and_serves_text(
    model, llm, plugin_folder, monkeypatch, caplog, flags, cause
):
    body = """
    def capabilities(self, *given):
        found = super().capabilities(*given)
        return replace(found, features=found.features - {Feature.INPUT_EMBEDDINGS})
    """
    install_plugin(plugin_folder, "blind", cpu_variant(body))
    if not flags:
        monkeypatch.setattr(setup, "find_spec", lambda name: None)
    with caplog.at_level(logging.INFO, "engine"), started(model, **flags) as blind:
        with pytest.raises(RequestError, match=cause):
            blind.chat([user(part(1))])
        found, expected = (x.generate("Hi", GREEDY, use_tqdm=False)[0] for x in (blind, llm))
    assert found.outputs[0].logprobs == expected.outputs[0].logprobs
    assert "Images are refused" in caplog.text


def test_processor_options_are_applied_or_refused(model):
    with without_image_process():
        with started(model, mm_processor_kwargs={"min_pixels": 16, "max_pixels": 64}) as small:
            (result,) = small.generate(prompt(drawn(32, 32)), GREEDY, use_tqdm=False)
        assert result.prompt_token_ids.count(FIRST_ID) == 4
        for wrong in ({"fps": 2}, {"max_pixels": "many"}):
            with pytest.raises(ConfigError, match="--mm-processor-kwargs"):
                started(model, mm_processor_kwargs=wrong)


def test_a_template_that_only_the_processor_has_and_that_needs_parts(tmp_path):
    model = save_vision_model(tmp_path, "idefics3")
    Path(model, "chat_template.jinja").unlink()
    template = "{% for p in messages[0].content %}{{ '<image>' if p.type == 'image' else p.text }}"
    saved = {"chat_template": template + "{% endfor %}"}
    Path(model, "chat_template.json").write_text(json.dumps(saved))
    with started(model) as llm:
        assert llm.chat([{"role": "user", "content": "Hi"}], GREEDY, False)[0].prompt == "Hi"


def image_processes():
    children = psutil.Process().children()
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "engine.runtime.images.child" in child.cmdline()]


@pytest.mark.slow
def test_the_image_process_starts_when_needed_and_again_after_a_crash(model, llm):
    given = prompt(drawn(30, 18, 7))
    with started(model) as own, ThreadPoolExecutor() as pool:
        own.generate("Hi", GREEDY, use_tqdm=False)
        assert image_processes() == []
        first = pool.submit(own.generate, given, GREEDY, use_tqdm=False)
        wait_until(image_processes)
        image_processes()[0].kill()
        with pytest.raises(EngineError, match="The image process was killed"):
            first.result()
        found, expected = (x.generate(given, GREEDY, use_tqdm=False)[0] for x in (own, llm))
        assert found.outputs[0].token_ids == expected.outputs[0].token_ids
    assert image_processes() == []


def shape(kind, colour):
    image = Image.new("RGB", (320, 240), "white")
    getattr(ImageDraw.Draw(image), kind)((90, 50, 230, 190), fill=colour)
    return image


def check_smolvlm(platform, options, shapes):
    flags = ["--platform", platform, "--dtype", "float32", "--max-model-len", "2048"]
    flags += ["--mm-processor-kwargs", json.dumps(options)] if options else []
    question, answers = {"type": "text", "text": "Which shape is this?"}, []
    with running_server(SMOLVLM, *flags, "--kv-cache-memory-bytes", str(2**27)) as server:
        for image in shapes:
            sent = user({"type": "image_url", "image_url": {"url": data_url(image)}}, question)
            answer = server.client().chat.completions.create(
                model=SMOLVLM, messages=[sent], temperature=0, max_tokens=10
            )
            answers.append(answer.choices[0].message.content)
    processor, reference = AutoProcessor.from_pretrained(SMOLVLM), load_reference(SMOLVLM)
    text = processor.apply_chat_template(
        [user({"type": "image"}, question)], add_generation_prompt=True
    )
    for image, answer in zip(shapes, answers, strict=True):
        inputs = processor(images=[image], text=text, return_tensors="pt", **options)
        with torch.no_grad():
            ids = reference.generate(**inputs, do_sample=False, max_new_tokens=10)[0]
        expected = processor.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True)
        assert answer == expected
    return answers


@pytest.mark.slow
def test_smolvlm_gives_transformers_text_through_the_openai_client():
    shapes = [shape("ellipse", "red"), shape("rectangle", "blue")]
    circle, square = check_smolvlm("cpu", {"do_image_splitting": False}, shapes)
    assert "circle" in circle.lower()
    assert "circle" not in square.lower()
