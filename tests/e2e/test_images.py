import base64
import functools
import io
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.e2e.servers import (
    all_ready,
    ask,
    ask_across,
    assert_pools_empty,
    fails,
    seen_usable,
    wait_for,
)
from tests.models import save_vision_model

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# 30,000 pixels square, with a frame that is cleared to the background as the file is opened.
HUGE_GIF = b"GIF89a0u0u\x80\0\0\0\0\0\xff\0\xff!\xf9\4\x08\0\0\0\0,\0\0\0\x000u0u\0\2\2D\1\0;"


def encoded(image, image_format="PNG"):
    image.save(data := io.BytesIO(), image_format)
    return data.getvalue()


def noise(seed, width=50, height=40, image_format="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return encoded(Image.fromarray(pixels), image_format)


def png_claiming_size(width, height):
    """A small PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + (data := noise(0))[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def chat(*parts):
    parts = [{"text": it} if isinstance(it, str) else {"image": it} for it in parts]
    return {"messages": [{"role": "user", "parts": parts}]}


@functools.lru_cache(1)
def reference_model(model):
    loaded = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    return AutoProcessor.from_pretrained(model), loaded


def true_answer(model, count, *parts):
    processor, loaded = reference_model(model)
    content = [
        {"type": "text", "text": it} if isinstance(it, str) else {"type": "image"} for it in parts
    ]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    images = [Image.open(io.BytesIO(it)) for it in parts if isinstance(it, bytes)] or None
    inputs = processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
    output = loaded.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return output[0, -count:].tolist()


@pytest.fixture(scope="module")
def cluster(start_shared, tmp_path_factory):
    model = save_vision_model(tmp_path_factory.mktemp("vision"))
    nodes = [start_shared("decode", model, "--kv-blocks=256", fault="slow") for _ in range(2)]
    flags = ["--kv-blocks=256", "--max-num-batched-tokens=7"]  # Prefill chunks end mid-image.
    prefill = start_shared(
        "prefill", model, *flags, f"--decode={nodes[0].address},{nodes[1].address}"
    )
    all_ready(prefill, *nodes)
    wait_for(seen_usable(prefill, *nodes))
    return SimpleNamespace(**locals())


@pytest.mark.parametrize(
    "parts",
    [
        ["No image."],
        [noise(1), "What?"],
        ["This", noise(2, 90, 9, "JPEG"), "or", noise(3, 1, 3), "?"],
    ],
    ids=["none", "one", "two"],
)
async def test_greedy_output_matches_transformers(cluster, parts):
    answer = await ask(cluster.prefill, None, 12, chat=chat(*parts))
    assert answer.tokens == true_answer(cluster.model, 12, *parts) and answer.route.disaggregated
    assert ("encode" in [stage.name for stage in answer.stages]) == (len(parts) > 1)


async def test_prompts_that_differ_in_an_image_share_only_the_prefix_before_it(cluster):
    async def describe(seed):
        parts = [
            "Thirty-two tokens or more lead.",
            noise(seed),
            "Say what it shows, in a few words.",
        ]
        answer = await ask(cluster.prefill, None, chat=chat(*parts), routing_key="same node")
        assert answer.tokens == true_answer(cluster.model, 8, *parts)
        return answer

    first, other, again = await describe(4), await describe(5), await describe(4)
    assert first.tokens != other.tokens
    assert [it.usage.cached_tokens for it in (first, other)] == [0, 32]
    assert again.usage.cached_tokens > 80
    assert again.route.transferred_bytes < other.route.transferred_bytes


def test_responses_and_messages_take_images(cluster):
    data = base64.b64encode(noise(1)).decode()
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    for path, name, part in (("responses", "input", image), ("messages", "messages", block)):
        turns = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        body = {name: turns, "temperature": 0, "max_tokens": 5, "return_token_ids": True}
        _, answer = cluster.prefill.post(f"/v1/{path}", body)
        assert answer["token_ids"] == true_answer(cluster.model, 5, noise(1), "What?")
        _, refusal = cluster.prefill.post(f"/v1/{path}", body | {"truncate_prompt_tokens": 3})
        assert "cannot cut a prompt that has images" in refusal["error"]["message"]


async def test_a_data_url_is_an_image_and_no_other_url_is_fetched(cluster):
    def post(url):
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What?"},
        ]
        body = {"messages": [{"role": "user", "content": content}], "return_token_ids": True}
        return cluster.prefill.post(
            "/v1/chat/completions", body | {"temperature": 0, "max_tokens": 5}
        )

    _, answer = post(f"data:image/png;base64,{base64.b64encode(noise(1)).decode()}")
    assert answer["choices"][0]["token_ids"] == true_answer(cluster.model, 5, noise(1), "What?")
    assert len(answer["prompt_token_ids"]) == answer["usage"]["prompt_tokens"]
    for url, words in (
        (f"http://{cluster.prefill.http}/live", "fetches nothing"),
        ("data:;base64,a", "base64"),
    ):
        status, refusal = post(url)
        assert status == 400 and words in refusal["error"]["message"]


async def test_a_bad_image_is_refused_with_its_cause(cluster):
    for parts, words in [
        ([b"no image"], "none of JPEG"),
        ([b""], "none of JPEG"),
        ([noise(0), noise(0)[:-999]], "image 2 cannot be used"),
        ([noise(0, image_format="PCX")], "none of JPEG"),
        ([png_claiming_size(6001, 6000)], "limit of 36,000,000 pixels"),
        ([HUGE_GIF], "limit of 36,000,000 pixels"),
        ([noise(0)] * 17, "the limit is 16"),
        ([noise(0), "<image>"], "image token 2 times"),
    ]:
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", words):
            await ask(cluster.prefill, None, chat=chat(*parts))


async def test_a_request_with_an_image_survives_a_failover(cluster):
    def kill():
        next(node for node in cluster.nodes if node.metric("requests_running")).kill()

    assert_pools_empty(*cluster.nodes)
    answer = await ask_across(kill, cluster.prefill, None, 90, chat=chat(noise(6), "Go on."))
    assert answer.tokens == true_answer(cluster.model, 90, noise(6), "Go on.")


@pytest.mark.weights
async def test_smolvlm_matches_transformers(start):
    picture = Image.new("RGB", (400, 100), "white")
    ImageDraw.Draw(picture).ellipse((160, 10, 240, 90), "red")
    flags, parts = (
        ["--dtype=float32", "--kv-blocks=128"],
        [encoded(picture), "What is in this image?"],
    )
    node = start("decode", SMOL_VLM, *flags)
    all_ready(node, prefill := start("prefill", SMOL_VLM, *flags, f"--decode={node.address}"))
    answer = await ask(prefill, None, 12, chat=chat(*parts))
    print(answer.text, answer.stages)
    assert answer.tokens == true_answer(SMOL_VLM, 12, *parts) and "red" in answer.text.lower()
