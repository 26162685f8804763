from pathlib import Path

from kvrelay.v1.inference_pb2 import GenerateRequest
from prefill_server.chat.template import ChatTemplate
from prefill_server.input.images import ImageProcessor
from prefill_server.input.prompt import PromptProcessor, TokenLimit
from serving.tokenizer import Tokenizer
from tests.models import BOS, byte_tokenizer


def test_a_chat_has_one_bos_though_template_and_tokenizer_both_add_it(tiny):
    tokenizer, chat = Tokenizer(Path(tiny)), [{"role": "user", "content": "hi"}]
    inputs = PromptProcessor(
        tokenizer=tokenizer,
        vocab_size=258,
        limit=TokenLimit(99, ""),
        chat_template=ChatTemplate(tokenizer),
        images=ImageProcessor(vision=None, max_wait_s=1),
    )
    tokens = inputs.prompt(GenerateRequest(chat={"messages": chat})).token_ids
    assert tokenizer.encode("hi").count(BOS) == tokens.count(BOS) == 1
    assert tokens == byte_tokenizer().apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
