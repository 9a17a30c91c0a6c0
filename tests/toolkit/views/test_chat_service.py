"""What the chat page calls, without a browser."""

import asyncio

import pytest

from sideloop._chat.service import ChatService
from support import Gate

QUESTION = {"turns": [{"text": "Hi", "files": []}], "settings": {}}


def test_two_tabs_on_one_reply_each_get_only_what_is_new_and_its_end(tiny):
    service = ChatService(tiny, "", {"allowed_token_ids": [70], "max_tokens": 1000})

    async def main():
        async def poll(tab):
            answer = await service.answer("poll", {"id": reply_id, "version": versions[tab]})
            versions[tab] = answer["version"]
            return answer["patches"]

        with Gate(tiny) as gate:
            reply_id, versions = (await service.answer("ask", QUESTION))["id"], [None, None]
            gate.wait()
            for is_first in (True, False, False):
                gate.step(2)
                for tab in (0, 1):
                    assert any(path == [] for _, path, _ in await poll(tab)) == is_first
            await service.answer("stop", {"id": reply_id, "forget": True})
            assert ("set", ["done"], True) in await poll(1)

    asyncio.run(main())


@pytest.mark.parametrize("defaults", [{"max_tokens": 1}, {"allowed_token_ids": [70]}, {"regex": "a+"}])
def test_an_alternative_that_is_ruled_out_is_refused_in_a_users_words(tiny, defaults):
    turn = {"text": "Hi", "files": [], "reply": {"rounds": [{"reasoning": "", "text": "a", "calls": []}]}}
    question = {"turns": [turn], "settings": {}, "branch": {"round": 0, "token_ids": [70, 71]}}
    answer = asyncio.run(ChatService(tiny, "", defaults).answer("ask", question))
    assert answer["error"].startswith("The reply cannot go on from that token")
