"""The path that a GPU takes. On a CPU, a tape of operations stands in for a CUDA graph."""

import pytest
import torch
from support.drafters import Oracle
from support.families import MIXTURES_AND_HYBRIDS
from support.heads import TARGET_LAYERS, eagle3
from support.recording import TapeRecorder, as_on_a_gpu
from support.reference import on_torch, save
from support.simulation import with_free_drafts
from support.tiny import write_model
from torch.overrides import TorchFunctionMode

from draftline import LLM, ModelError
from draftline.backends.model import SequenceInput
from draftline.backends.torch.backend import TorchBackend
from draftline.backends.torch.padding import Shape
from draftline.backends.torch.slots import SlotAccess
from draftline.checkpoint.registry import open_checkpoint

PROMPT = "The quick brown fox, the quick brown dog"
OPTIONS = [
    {},
    {"temperature": 1.2, "seed": 3, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    {"frequency_penalty": 0.7, "presence_penalty": -1, "repetition_penalty": 1.2},
    {"logit_bias": {5: 4, 9: -100}, "temperature": 0.5, "seed": 1, "stop": "e"},
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def start(request, monkeypatch):
    """Loads an LLM whose target and drafts all take the path."""

    def start(folder, **arguments):
        with monkeypatch.context() as patch:
            if request.param == "cpu":
                backend = TorchBackend("cpu", None, False)
                patch.setattr(
                    "draftline.backends.selection.BackendSelector.load_draft",
                    lambda _, checkpoint, target: as_on_a_gpu(backend.load(checkpoint)),
                )
            llm = on_torch(folder, request.param, **arguments)
        if request.param == "cpu":
            as_on_a_gpu(llm._runtime.engine.target)
        return with_free_drafts(llm)

    return start


@pytest.mark.parametrize("policy", [{"draft_tokens": 3}, {"tree_nodes": 10}, {}], ids=str)
def test_it_gives_what_the_host_gives(start, target, draft, policy, caplog):
    plain, llm = on_torch(target, draft=None), start(target, draft=[draft, "lookup"], **policy)
    for options in OPTIONS:
        options = options | {"max_tokens": 30, "logprobs": 2}
        result, expected = llm.generate(PROMPT, **options), plain.generate(PROMPT, **options)
        assert result.token_ids == expected.token_ids
        logprobs = [[token.logprob for token in answer.logprobs] for answer in (result, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
        assert result.stats.accepted_tokens or "stop" in options
    assert llm.describe()["cuda_graphs"]
    assert "failed" not in caplog.text


def test_rejection_accepts_all_that_a_model_drafts_for_itself(start, target):
    llm = start(target, draft=target, draft_tokens=3, verifier="rejection")
    assert llm.generate(PROMPT, temperature=1, top_k=9, max_tokens=41).stats.acceptance > 0.95


class Waits(TorchFunctionMode):
    """Counts the calls that bring a tensor's values to the host."""

    NAMES = frozenset({"tolist", "item", "numpy", "__array__", "__int__", "__float__", "__bool__"})
    count = 0

    def __torch_function__(self, function, types, arguments=(), named=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*arguments, **named or {})


@pytest.mark.parametrize("options", OPTIONS[:3])
def test_the_host_reads_each_draft_pass_and_each_verified_row_once(start, target, draft, options):
    stream = start(target, draft=draft, draft_tokens=4).stream(PROMPT, **options)
    next(stream), next(stream)
    with Waits() as waits:
        chunk = next(stream)
    assert waits.count == 4 + len(chunk.token_ids)


def test_graphs_outlast_a_growing_cache(start, folder):
    save(folder, {"max_position_embeddings": 8192})
    plain, llm = on_torch(folder, draft=None), start(folder, draft_tokens=2)
    capacity = llm._runtime.engine.target.pool.capacity
    for prompt in ("ab", "abc" * (capacity // 3 - 2), "abc" * 170):
        assert llm.generate(prompt, max_tokens=12) == plain.generate(prompt, max_tokens=12)
    assert llm._runtime.engine.target.pool.capacity > capacity
    assert llm.describe()["cuda_graphs"]


def test_a_model_that_waits_for_the_device_runs_eagerly(start, folder, caplog):
    save(folder, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}})
    llm = start(folder, draft_tokens=2)
    assert "runs without CUDA graphs" in caplog.text
    assert not llm.describe()["cuda_graphs"]
    assert llm.generate(PROMPT, max_tokens=9) == on_torch(folder).generate(PROMPT, max_tokens=9)


def test_experts_run_in_graphs_where_grouped_mm_would_wait(start, folder):
    save(folder, MIXTURES_AND_HYBRIDS["mixtral"])
    before, llm = TapeRecorder.recordings, start(folder, draft="lookup", draft_tokens=5)
    assert llm.generate(PROMPT, max_tokens=30) == on_torch(folder).generate(PROMPT, max_tokens=30)
    assert llm.describe()["cuda_graphs"]
    assert TapeRecorder.recordings > before or llm.describe()["device"] != "cpu"


def taped(folder):
    return as_on_a_gpu(TorchBackend("cpu", None, False).load(open_checkpoint(folder)))


def test_a_capture_that_runs_out_of_memory_is_tried_again(target, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    def run_a_new_shape():
        batch = [SequenceInput.chain(model.new_cache(), [1], [0]) for _ in range(2)]
        return model.forward(batch)[0].logits, TapeRecorder.recordings - before

    model, before = taped(target), TapeRecorder.recordings
    monkeypatch.setattr("draftline.backends.torch.graphs._RETRY_PASSES", 2)
    with monkeypatch.context() as patch:
        patch.setattr(TapeRecorder, "record", out_of_memory)
        expected, _ = run_a_new_shape()
    results = [run_a_new_shape() for _ in range(4)]
    assert [captures for _, captures in results] == [0, 0, 1, 1]
    assert all(torch.equal(logits, expected) for logits, _ in results)


def test_graphs_with_as_many_tokens_share_their_logits(target):
    model = taped(target)
    for batch, tokens in ((2, 4), (4, 2), (8, 1)):
        model.forward([SequenceInput.chain(model.new_cache(), [1] * tokens) for _ in range(batch)])
    with torch.inference_mode():
        results = [replay().logits for _, replay in model.graphs._recorded.values()]
    eights = [logits for logits in results if logits.shape[:2].numel() == 8]
    assert (len(eights), len({logits.data_ptr() for logits in eights})) == (4, 1)


def test_one_long_sequence_does_not_pad_the_short_ones(folder, monkeypatch):
    save(folder, {"max_position_embeddings": 8192})
    llm, start, copied = on_torch(folder, draft=None), SlotAccess.__init__, []
    prompts = ["a" * 6000, *map(str, range(32))]
    expected = [llm.generate(prompt, max_tokens=20) for prompt in prompts]

    def watched(self, pool, writes, reads):
        copied.append(reads.numel())
        start(self, pool, writes, reads)

    llm.generate(prompts[0], max_tokens=1)
    monkeypatch.setattr(SlotAccess, "__init__", watched)
    assert llm.generate_batch(prompts, max_tokens=20) == expected
    assert 6000 < max(copied) < 2.1 * 6000


class AttentionShapes(TorchFunctionMode):
    """Collects the batch, token and context sizes that attention is called with."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            queries, keys = arguments[:2]
            self.seen.add((len(queries), queries.shape[2], keys.shape[2]))
        return function(*arguments, **named or {})


def test_heads_and_eager_passes_repeat_a_few_shapes(tmp_path):
    eagle3(tmp_path / "head")
    # With grouped heads, transformers lays a group's queries out as if they were tokens.
    model = write_model(tmp_path / "model", num_hidden_layers=TARGET_LAYERS, num_key_value_heads=6)
    llm = on_torch(model, draft=tmp_path / "head", draft_tokens=2)
    runtime, runs = llm._runtime, []
    for runtime.engine.target.network.pads_to_buckets in (False, True):
        llm.clear_cache()
        with AttentionShapes() as shapes:
            results = llm.generate_batch(["a", "bc" * 70, "def"], max_tokens=25, logprobs=0)
        runs.append((shapes.seen, results))
    (unpadded, expected), (padded, results) = runs
    assert len(padded) < 12 < 25 < len(unpadded)
    assert {context for *_, context in padded} == {512}
    assert {size for shape in padded for size in shape[:2]} <= {1, 2, 4, 256}
    for result, plain in zip(results, expected, strict=True):
        assert result.token_ids == plain.token_ids
        logprobs = [[token.logprob for token in answer.logprobs] for answer in (result, plain)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_a_prefill_chunk_is_padded_by_little():
    assert Shape(3, 33, 513).bucket() == (4, 64, 1024)
    assert Shape(1, 1025, 1025).bucket() == (1, 1152, 2048)


def test_logits_that_are_not_finite(start, target):
    llm = start(target, draft=Oracle(), draft_tokens=2)
    llm._runtime.engine.target.network.module.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ModelError, match="not finite"):
        llm.generate(PROMPT)


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_a_drafter_of_tensors_that_are_nonsense(start, target, fill, caplog):
    class Nonsense(Oracle):
        def start(self, context):
            return self

        def propose(self, paths):
            return [torch.full((100,), fill, dtype=torch.float16, requires_grad=True)] * len(paths)

        def commit(self, tokens):
            pass

    llm = start(target, draft=Nonsense(), draft_tokens=2)
    for options in OPTIONS:
        expected = llm.generate(PROMPT, max_tokens=8, speculate=False, **options)
        assert llm.generate(PROMPT, max_tokens=8, **options) == expected
    assert "failed" not in caplog.text


def test_a_short_request_records_nothing_new_and_slots_are_conserved(target):
    model = taped(target)
    before, cache = TapeRecorder.recordings, model.new_cache()
    for count in range(1, 20):
        model.forward([SequenceInput.chain(cache, range(count), [count - 1])])
        cache.keep(range(count // 2))
    assert TapeRecorder.recordings == before
    cache.truncate(7)
    assert model.kv_bytes == 7 * model.info.kv_bytes_per_token
    del cache
    assert model.kv_bytes == 0
    assert sorted(model.pool._free) == list(range(1, model.pool.capacity))


@needs_gpu
def test_auto_takes_the_gpu_for_target_and_draft(target, draft, monkeypatch):
    monkeypatch.setattr("draftline.backends.machine.may_have_gpu", lambda: True)
    llm = LLM(target, draft=draft, dtype="bfloat16")
    assert llm.describe()["device"].startswith("cuda")
    assert llm._runtime.engine.drafters[0].model.graphs.working
    assert LLM(target).describe()["backend"] == "torch"
    assert len(llm.generate(PROMPT, max_tokens=30).token_ids) == 30
