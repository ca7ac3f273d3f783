"""A real engine with a tiny Qwen2-VL, which takes images and video, on a private and on a shared daemon."""

import peft
import pytest
import safetensors.torch
import torch
import transformers

from tiny import SIZES
from tiny_media import END, IMAGE, START, VIDEO, save_qwen2_vl, tokenizer
from vllm_engine import COLD, connector, same, tokens

IMAGE_TOKENS = 16
CHUNK = 256
BLOCK_BYTES = 128 * 2 * 2 * 64 * 2 * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_qwen2_vl(tmp_path_factory.mktemp("qwen2_vl"))


@pytest.fixture(scope="module", params=["private", "shared"])
def vllm(request, start_for_module, folder, daemon):
    settings = {"memory": "1200MiB"} if request.param == "private" else {"address": daemon.address}
    options = {"skip_tokenizer_init": False, "kv_cache_memory_bytes": 20 * BLOCK_BYTES, "max_model_len": 2048}
    vllm = start_for_module(folder, connector(**settings), limit_mm_per_prompt={"image": 4, "video": 1}, **options)
    yield vllm
    vllm.close()


def prompt(*parts, **more):
    """Runs of text are given by their length, and items as a modality and a seed."""
    media = [part for part in parts if isinstance(part, tuple)]
    ids = []
    for number, part in enumerate(parts):
        ids += tokens(part, number) if isinstance(part, int) else [START, VIDEO if part[0] == "video" else IMAGE, END]
    return {"tokens": ids, "media": media, "sampling": {"allowed_token_ids": [*range(START)]}, **more}


def one_by_one(vllm, *requests):
    return [vllm.check(request)[0] for request in requests]


@pytest.mark.parametrize("modality", ["image", "video"])
def test_an_item_hits_only_itself_and_shares_the_text_before_it(vllm, modality):
    first, second = (prompt(300, (modality, seed), 300, cache_salt=modality) for seed in (1, 2))
    assert one_by_one(vllm, first, second, first, second) == [0, 256, 512, 512]


def test_without_media_identity_another_image_gets_the_first_ones_answer(vllm):
    vllm.run(
        "from kvloom.engines.vllm.identity import media\ndriver.media = M = media.Media\n"
        "media.Media = lambda _, *at: M('x', *at)"
    )
    try:
        first, second = (vllm.generate(prompt(100, ("image", seed), 200, cache_salt="control"))[0] for seed in (1, 2))
    finally:
        vllm.run("from kvloom.engines.vllm.identity import media\nmedia.Media = driver.media")
    assert second["cached"] == 256 and same(second, first)
    assert not same(second, vllm.generate(prompt(100, ("image", 2), 200, params=COLD))[0])


def test_hundreds_of_images_of_one_shape_never_meet(vllm, request):
    count = 2000 if "private" in request.node.name else 200
    requests = [prompt(220, ("image", 100 + seed), 30) for seed in range(count)]
    for one in requests:
        one["sampling"]["max_tokens"] = 1
    cold = vllm.generate(*requests)
    warm = vllm.generate(*requests)
    assert {answer["cached"] for answer in cold} <= {0, 128}  # the text's block, from vLLM's own cache
    assert {answer["cached"] for answer in warm} == {256} and all(map(same, warm, cold))


@pytest.mark.parametrize("first_token", [CHUNK - IMAGE_TOKENS + shift for shift in (-1, 0, 1, 8, 15, 16, 17)])
def test_an_image_at_each_phase_of_a_chunk_boundary(vllm, first_token):
    first, second = (prompt(first_token - 1, ("image", n), 40, cache_salt=str(first_token)) for n in (1, 2))
    assert one_by_one(vllm, first, second, first, second) == [0, CHUNK * (first_token >= CHUNK), CHUNK, CHUNK]


def test_several_images_count_in_their_order_among_text_requests(vllm):
    def with_images(*seeds):
        return prompt(*(part for seed in seeds for part in (250, ("image", seed))), 250, cache_salt="several")

    mixed = [with_images(1, 2, 3), {"tokens": tokens(700), "cache_salt": "several"}, with_images(2, 1, 3)]
    assert one_by_one(vllm, *mixed, with_images(1, 2, 4), with_images(1, 4, 3)) == [0, 0, 0, 768, 512]
    assert all(vllm.check(*mixed))


def test_preempted_image_requests_resume_with_the_same_tokens(vllm):
    requests = [prompt(5, ("image", seed), 480) for seed in range(20, 24)]
    for request in requests:
        request["sampling"]["max_tokens"] = 100
    before = vllm.metric("vllm:num_preemptions")
    vllm.check(*requests, *(prompt(5, ("image", seed), 480) for seed in (24, 25)))
    vllm.check(*[request | {"tokens": request["tokens"] + tokens(120)} for request in requests])
    assert vllm.metric("vllm:num_preemptions") > before


def test_an_id_that_the_caller_chose_is_not_trusted(vllm):
    request, other = (
        prompt(300, ("image", seed), 300, cache_salt="chosen", multi_modal_uuids={"image": [name]})
        for seed, name in enumerate(["0x1234", "0x11234"])
    )
    assert one_by_one(vllm, request, other, request) == [0, 256, 256]
    assert vllm.generate(request)[0]["kvloom"]["reason"].startswith("media")


def test_a_chosen_id_that_looks_like_a_digest_does_not_join_two_images(vllm):
    def request(seed):
        """With processor arguments, vLLM hashes the caller's id."""
        chosen = {"multi_modal_uuids": {"image": ["my-cat"]}, "mm_processor_kwargs": {"do_normalize": True}}
        return prompt(300, ("image", seed), 300, cache_salt="hashed", **chosen)

    def after_a_restart(seed):
        vllm.run("llm.reset_mm_cache(), llm.llm_engine.reset_encoder_cache()")
        vllm.run("driver.scheduler.connector._scheduler._lookups._media_identifier._checksums_by_id.clear()")
        return vllm.check(request(seed))[0]

    assert list(map(after_a_restart, (1, 2, 1, 2))) == [0, 256, 512, 512]
    vllm.run("llm.reset_mm_cache()")  # the encoder's cache will answer for the third image with the second
    assert vllm.generate(request(3))[0]["kvloom"]["reason"].startswith("media")
    assert after_a_restart(3) == 256
    vllm.run(
        "from kvloom.engines.vllm.identity import media\n"
        "driver.checksum = media._checksum\n"
        "media._checksum = lambda _: ''"
    )
    try:
        with pytest.raises(AssertionError, match="differs"):
            after_a_restart(1)
            after_a_restart(2)
    finally:
        vllm.run("from kvloom.engines.vllm.identity import media\nmedia._checksum = driver.checksum")


def test_an_adapter_that_comes_with_a_modality_counts_by_content(start_vllm, folder, daemon, tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        model = transformers.Qwen2VLForConditionalGeneration.from_pretrained(folder)
        peft.get_peft_model(model, config).save_pretrained(tmp_path)
        options = {"enable_lora": True, "default_mm_loras": {"image": str(tmp_path)}, "skip_tokenizer_init": False}
        return start_vllm(folder, connector(address=daemon.address), max_model_len=2048, **options)

    text = prompt(600, cache_salt="adapter")
    image = prompt(600, ("image", 1), 200, cache_salt="adapter")
    assert one_by_one(start(1), text, image, text, image) == [0, 0, 512, 768]  # not even their text is shared
    assert one_by_one(start(2), text, image, image) == [512, 0, 768]


def test_a_clip_hits_only_itself_among_several(start_vllm, tmp_path):
    text = SIZES | {"model_type": "qwen2", "hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.08}
    audio = {"encoder_layers": 1, "d_model": 64, "encoder_attention_heads": 1, "encoder_ffn_dim": 64}
    torch.manual_seed(0)
    config = transformers.Qwen2AudioConfig(text_config=text, audio_config=audio, audio_token_index=IMAGE)
    transformers.Qwen2AudioForConditionalGeneration(config).save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(file := tmp_path / "model.safetensors")  # named as the published ones are
    safetensors.torch.save_file({name.replace(".model.model.", ".model."): one for name, one in weights.items()}, file)
    words = tokenizer(["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"])
    transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(128), words).save_pretrained(tmp_path)
    options = {"skip_tokenizer_init": False, "max_model_len": 2048, "limit_mm_per_prompt": {"audio": 2}}
    vllm = start_vllm(tmp_path, connector(memory="128MiB"), **options)
    clips = [prompt(300, ("audio", a), 250, ("audio", b), 250) for a, b in ((1, 2), (1, 3), (3, 2))]
    assert one_by_one(vllm, *clips, *clips) == [0, 512, 256, 768, 768, 768]
    answers = [vllm.generate(clip | {"params": COLD})[0] for clip in clips]
    assert not same(answers[0], answers[1]) and not same(answers[0], answers[2])
