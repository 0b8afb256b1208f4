"""`AsyncLLM`, on a tiny model."""

import asyncio
from dataclasses import replace
from string import ascii_letters

import psutil
import pytest

from engine import (
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    ConfigError,
    EngineDeadError,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)

from support.in_process import held_at_second_token
from support.servers import wait_until

IN_PROCESS = {"platform": "cpu", "distributed_executor_backend": "uni"}
SEEDED = SamplingParams(
    n=3, seed=1, min_tokens=2, stop=list(ascii_letters), logprobs=1, prompt_logprobs=0
)
LONG = SamplingParams(max_tokens=500, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_model, **IN_PROCESS))
    yield llm
    llm.shutdown()


async def collect(results):
    return [result async for result in results]


def run(llm, params, prompt="Once", **changes):
    """Each call has an event loop of its own."""
    params = replace(params, **changes)

    async def main():
        results, first = llm.generate(prompt, params, "mine"), []
        if params.output_kind is not RequestOutputKind.FINAL_ONLY:
            with held_at_second_token():  # Or a slow reader might get all in one result.
                first = [await anext(results)]
        return first + await collect(results)

    return asyncio.run(main())


def summary(output):
    entries = [list(entry) for entry in output.logprobs]
    total = pytest.approx(output.cumulative_logprob, abs=1e-3)
    return output.text, output.token_ids, entries, total, output.finish_reason, output.stop_reason


@pytest.fixture(scope="module")
def expected(tiny_llm):
    outputs = tiny_llm.generate("Once", SEEDED)[0].outputs
    assert len({len(output.token_ids) for output in outputs}) > 1, "They should end apart."
    return list(map(summary, outputs))


def assert_freed(llm):
    scheduler = llm._engine.loop.scheduler
    wait_until(lambda: not scheduler.running and scheduler.cache.usage == 0, 30)
    assert not llm._streams


def test_results_are_cumulative_and_end_as_those_of_llm(llm, expected):
    *earlier, last = run(llm, SEEDED)
    assert list(map(summary, last.outputs)) == expected
    assert (last.request_id, last.prompt, last.finished) == ("mine", "Once", True)
    assert len(last.prompt_logprobs) == len(last.prompt_token_ids) == 5
    assert earlier and not any(result.finished for result in earlier)
    counts = [sum(len(o.token_ids) for o in result.outputs) for result in (*earlier, last)]
    assert counts == sorted(set(counts))
    for result in earlier:
        for output, final in zip(result.outputs, last.outputs, strict=True):
            assert final.text.startswith(output.text)


def test_deltas_add_up_and_each_choice_ends_once(llm, expected):
    results = run(llm, SEEDED, output_kind=RequestOutputKind.DELTA)
    assert [result.finished for result in results] == [False] * (len(results) - 1) + [True]
    assert [bool(r.prompt_logprobs) for r in results] == [True] + [False] * (len(results) - 1)
    for index, wanted in enumerate(expected):
        *earlier, last = own = [o for r in results for o in r.outputs if o.index == index]
        assert not any(output.finished() for output in earlier)
        joined = replace(
            last,
            text="".join(output.text for output in own),
            token_ids=[token for output in own for token in output.token_ids],
            logprobs=[entry for output in own for entry in output.logprobs],
        )
        assert summary(joined) == wanted


@pytest.mark.parametrize(
    "prompt", [TextPrompt(prompt="Once"), TokensPrompt(prompt_token_ids=[256, 46, 77, 66, 68])]
)
def test_final_only_gives_one_result(llm, expected, prompt):
    (result,) = run(llm, SEEDED, prompt, output_kind=RequestOutputKind.FINAL_ONLY)
    assert list(map(summary, result.outputs)) == expected


def test_abort_ends_all_with_that_id_and_no_other(llm):
    async def main():
        with held_at_second_token():
            streams = [llm.generate("x", replace(LONG, max_tokens=9), name) for name in "aab"]
            await anext(streams[0])
            readers = [asyncio.create_task(collect(stream)) for stream in streams]
            await asyncio.sleep(0)  # The first waits for a token, and the others are tokenized.
            await llm.abort(["a", "unknown"])
            await asyncio.wait(readers[:2])
        return [results[-1].outputs[0] for results in await asyncio.gather(*readers)]

    endings = [(output.finish_reason, len(output.token_ids)) for output in asyncio.run(main())]
    assert endings == [("abort", 1), ("abort", 0), ("length", 9)]
    assert_freed(llm)


@pytest.mark.parametrize("way", ["cancel", "break"])
def test_a_reader_who_leaves_frees_the_request(llm, way):
    async def read(started):
        async for _ in llm.generate("x", LONG, "a"):
            started.set_result(next(iter(llm._engine.loop.scheduler.running)))
            if way == "break":
                break

    async def main():
        with held_at_second_token():
            reader = asyncio.create_task(read(started := asyncio.Future()))
            sequence = await started
            reader.cancel()
            await asyncio.to_thread(wait_until, lambda: not llm._streams, 30)
        return sequence

    sequence = asyncio.run(main())
    assert_freed(llm)
    assert len(sequence.output) < 5


@pytest.mark.parametrize(
    ("keywords", "backend"),
    [({"distributed_executor_backend": None}, "mp"), ({"data_parallel_backend": "ray"}, "ray")],
)
def test_the_default_backend_yields_to_a_given_one(monkeypatch, keywords, backend):
    monkeypatch.setattr("engine._async_llm.LibraryEngine", lambda settings: settings)
    assert AsyncLLM("m", **keywords)._engine.distributed_executor_backend == backend


def test_bad_input_is_refused_and_the_next_request_is_served(llm, tiny_model):
    with pytest.raises(RequestError, match="maximum context length"):
        run(llm, LONG, "x" * 600)
    with pytest.raises(RequestError, match="must be a SamplingParams, not dict"):
        asyncio.run(collect(llm.generate("x", {}, "a")))
    with pytest.raises(RequestError, match=r"no data parallel rank 1.*from 0 to 0"):
        asyncio.run(collect(llm.generate("x", LONG, "a", data_parallel_rank=1)))
    with pytest.raises(ConfigError, match="Did you mean max_model_len"):
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_model, max_model_length=8))
    assert run(llm, LONG, max_tokens=2)[-1].finished
    assert llm.get_tokenizer().eos_token == "</s>"
    assert_freed(llm)


def test_shutdown_fails_open_requests_and_later_ones(tiny_model):
    async def main():
        stream = llm.generate("x", LONG, "a")
        with held_at_second_token():
            await anext(stream)
            await llm.check_health()
            closing = asyncio.create_task(asyncio.to_thread(llm.shutdown))
            await asyncio.to_thread(wait_until, lambda: llm._engine.loop.death)
        await closing
        for call in (collect(stream), llm.check_health(), collect(llm.generate("x", LONG, "b"))):
            with pytest.raises(EngineDeadError, match="closed"):
                await call

    llm = AsyncLLM(tiny_model, **IN_PROCESS)
    asyncio.run(main())


@pytest.mark.slow
def test_by_default_the_worker_has_a_process_which_shutdown_ends(tiny_model, expected):
    others = set(psutil.Process().children())
    llm = AsyncLLM(tiny_model, platform="cpu")
    (worker,) = set(psutil.Process().children()) - others
    assert list(map(summary, run(llm, SEEDED)[-1].outputs)) == expected
    llm.shutdown()
    assert not worker.is_running()
