"""A trained vision-language model, whose answer shows which image's KV it was given."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from kvloom.engines.transformers.images import RequestImages

pytestmark = pytest.mark.hub
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def smolvlm():
    return AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(SMOLVLM)


@pytest.fixture
def ask(processor):
    """Return a function that asks a model for an image's colour, and returns the answer and the prompt's length."""

    def ask(model, colour):
        before = {"type": "text", "text": "Look closely at the picture that follows. " * 6}
        after = {"type": "text", "text": "What colour is the picture? Answer with one word, and say nothing else."}
        chat = [{"role": "user", "content": [before, {"type": "image"}, after]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(
            text=text, images=[Image.new("RGB", (256, 256), colour)], do_image_splitting=False, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        answer = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, length:]
        return processor.decode(answer).lower(), length

    return ask


def test_two_images_of_one_size_get_their_own_answers_and_the_same_image_hits(smolvlm, ask, wrap):
    cached = wrap(smolvlm, memory="64MiB")
    red, length = ask(smolvlm, "red")
    blue, _ = ask(smolvlm, "blue")
    assert "red" in red
    assert "blue" in blue
    runs = [(ask(cached, colour)[0], cached.last.exact_tokens) for colour in ("red", "blue", "red", "blue")]
    whole = (length - 1) // 16 * 16
    assert runs == [(red, 0), (blue, 48), (red, whole), (blue, whole)]


def test_without_media_identity_the_blue_image_is_called_red(smolvlm, ask, wrap, monkeypatch):
    monkeypatch.setattr(RequestImages, "media_of_row", lambda *_: [])
    cached = wrap(smolvlm, memory="64MiB")
    assert "red" in ask(cached, "red")[0]
    assert "red" in ask(cached, "blue")[0]
