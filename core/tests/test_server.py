"""The routes, through the real `openai` client."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from engine import SamplingParams

from support.servers import running_server

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model, "--platform", "cpu", "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture
def client(server):
    return server.client()


def test_it_listens_on_loopback_and_lists_its_model(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_http_and_python_give_the_same_answer(client, tiny_llm):
    expected = tiny_llm.chat(HI, SamplingParams(seed=5, max_tokens=20, logprobs=2))[0]
    answer = client.chat.completions.create(
        model="tiny", messages=HI, seed=5, max_tokens=20, logprobs=True, top_logprobs=2
    )
    assert answer.choices[0].message.content == expected.outputs[0].text
    assert answer.usage.prompt_tokens == len(expected.prompt_token_ids)
    total = sum(token.logprob for token in answer.choices[0].logprobs.content)
    assert total == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-3)


def test_concurrent_streams_join_to_the_whole_answers(client):
    def ask(seed):
        request = {"model": "tiny", "messages": HI, "seed": seed, "max_tokens": 30}
        whole = client.chat.completions.create(**request)
        usage = {"include_usage": True}
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options=usage)
        assert (
            "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
        )
        assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(16)))


def test_several_prompts_and_choices_are_indexed_in_order(client):
    answer = client.completions.create(
        model="tiny", prompt=["ab", "cd"], n=2, echo=True, max_tokens=3
    )
    assert [(c.index, c.text[:2]) for c in answer.choices] == list(
        enumerate(["ab", "ab", "cd", "cd"])
    )


def test_echo_scores_the_prompt(client):
    answer = client.completions.create(
        model="tiny", prompt="abc", echo=True, logprobs=1, max_tokens=0
    )
    logprobs = answer.choices[0].logprobs
    assert logprobs.tokens == ["<s>", "a", "b", "c"]
    assert logprobs.token_logprobs[0] is None and max(logprobs.token_logprobs[1:]) < 0


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": [10**6]},
        {"prompt": "x" * 600},
        {"max_tokens": 600},
        {"top_k": 0.01},
        {"use_beam_search": True},
    ],
)
def test_bad_input_is_a_400_and_the_next_request_is_served(server, client, fields):
    response = httpx.post(f"{server.url}/v1/completions", json={"prompt": "x", **fields})
    assert (response.status_code, response.json()["error"]["code"]) == (400, 400)
    assert client.completions.create(model="tiny", prompt="x", max_tokens=1).choices


def test_another_model_is_a_404(client):
    with pytest.raises(openai.NotFoundError, match="Use 'tiny'"):
        client.completions.create(model="huge", prompt="x")
