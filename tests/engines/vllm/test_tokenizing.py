"""kvloom's prompt for an OpenAI request, beside the one that vLLM's server makes."""

import copy
from types import SimpleNamespace

import pytest
from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers import chat_utils, hf
from vllm.renderers.base import BaseRenderer

from kvloom.cli.tokenizing import tokenize_request

from tiny_media import tokenizer
from vllm_engine import is_old

SHOWS_ALL = "{{ messages | tojson }} {{ tools | tojson }} {{ enable_thinking }} {{ add_generation_prompt }}"
READS_PARTS = SHOWS_ALL + "{% for message in messages %}{% for part in message.content %}{% endfor %}{% endfor %}"
USER = {"role": "user", "content": "a"}
NEW = pytest.mark.skipif(is_old(), reason="vLLM 0.32 makes another prompt of it")


def says(role, *parts, **fields):
    return {"role": role, "content": [{"type": "text", "text": part} for part in parts], **fields}


def calls(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}, "id": "1"}
    return [USER, {"role": "assistant", "tool_calls": [call]}, says("tool", "b", "", "c", tool_call_id="1")]


def tool(**fields):
    return {"type": "function", "function": {"strict": True, "parameters": {}, "name": "f"}, **fields}


@pytest.fixture(scope="module")
def config(llama):
    return ModelConfig(str(llama), skip_tokenizer_init=True, dtype="float32")


def template_options(request, template):
    """Return what vLLM's server passes to the template. From 0.36 on, the renderer works out a part of it."""
    if not hasattr(BaseRenderer, "resolve_chat_params"):
        return request.build_chat_params(template, "auto").chat_template_kwargs
    renderer = SimpleNamespace(chat_template_config=None)
    return BaseRenderer.resolve_chat_params(renderer, request.build_chat_params()).chat_template_kwargs


@pytest.mark.parametrize("template", [SHOWS_ALL, READS_PARTS], ids=["text", "parts"])
@pytest.mark.parametrize(
    "body",
    [
        {"messages": [says("system", "a"), says("user", "b", "", "c", name="n")], "reasoning_effort": "low"},
        {"messages": [USER, says("developer", "b"), says("system", "c")], "add_generation_prompt": False},
        {"messages": [USER, says("assistant", "b", reasoning_content="c"), USER]},
        {"messages": [USER, {"role": "assistant", "content": [{"type": "thinking", "thinking": "b"}]}]},
        *({"messages": calls(arguments), "tools": [tool()]} for arguments in ('{"b": 1, "a": 2}', "", "{", "[1]")),
        {"messages": [USER], "tools": [tool(defer_loading=True)]},
        pytest.param({"messages": [USER, {"role": "assistant", "refusal": "no"}]}, marks=NEW),
        {"messages": [says("system", "x-anthropic-billing-header: 1", "x-anthropic-billing-header: 2\nb"), USER]},
    ],
)
def test_a_chat_is_rendered_as_by_the_server(config, template, body):
    words = tokenizer([])
    words.chat_template = template
    words.encode = lambda text, **_: text.encode()
    request = ChatCompletionRequest(**copy.deepcopy(body))
    tools = request.tools and [one.model_dump() for one in request.tools]
    form = hf.resolve_chat_template_content_format(template, tools, "auto", words, model_config=config)
    messages = chat_utils.parse_chat_messages(request.messages, config, form)[0]
    options = template_options(request, template)
    theirs = hf.safe_apply_chat_template(
        config, words, messages, tools=tools, chat_template=template, tokenize=False, **options
    )
    assert bytes(tokenize_request(body, words)).decode() == theirs
