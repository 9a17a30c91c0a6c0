"""A served handle with both official clients, for the tests of the server's protocols."""

import contextlib
import json

import anthropic
import httpx
import openai
import pytest

import tiny_tools
from sideloop_apps.server import start
from support import DEADLINE, force, runner_of, share
from tiny import make_tokenizer, save_model

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call_text(city):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': {'city': city}})}\n</tool_call>"


class Served:
    """Its clients check every reply against their own types."""

    def __init__(self, handle, stack, **options):
        self.handle, self.requests = handle, []
        self.url = stack.enter_context(start(handle, served_model_name="tiny", api_key="key", **options)).url
        settings = {"api_key": "key", "max_retries": 0, "timeout": DEADLINE, "_strict_response_validation": True}
        self.openai = stack.enter_context(openai.OpenAI(base_url=f"{self.url}/v1", **settings))
        self.anthropic = stack.enter_context(anthropic.Anthropic(base_url=self.url, **settings))
        client = httpx.Client(base_url=self.url, headers={"x-api-key": "key"}, timeout=DEADLINE)
        self.http = stack.enter_context(client)
        self._runner, astream = runner_of(handle), handle.astream
        self._execute = self._runner.execute

        async def recorded(prompt, **settings):
            self.requests.append(settings | {"messages": prompt})
            return await astream(prompt, **settings)

        handle.astream = recorded
        stack.callback(delattr, handle, "astream")
        stack.callback(setattr, self._runner, "execute", self._execute)

    def script(self, reply):
        self._runner.execute = self._execute
        force(self.handle, self.handle.tokenizer.encode(reply, add_special_tokens=False))


@pytest.fixture
def serving():
    with contextlib.ExitStack() as stack:
        yield lambda handle, **options: Served(handle, stack, **options)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It thinks, and calls tools."""
    template = (
        "{{ bos_token }}{% if tools %}<|turn|>system\n{{ tools | tojson }}</s>{% endif %}{% for m in messages %}"
        "<|turn|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )
    tokenizer = make_tokenizer(template=template)
    tokenizer.add_tokens(tiny_tools.MARKERS, special_tokens=True)
    yield from share(save_model(tmp_path_factory.mktemp("thinker"), tokenizer=tokenizer, max_position_embeddings=2048))


@pytest.fixture
def served(thinker, serving):
    return serving(thinker)
