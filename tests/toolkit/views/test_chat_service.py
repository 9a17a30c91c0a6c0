"""What the chat page calls, without a browser."""

import asyncio
import json

import pytest

from sideloop._chat import held_replies
from sideloop._chat.service import ChatService
from support import DEADLINE, ENDLESS, TESTS, Gate, eventually, is_idle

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


async def soon(condition):
    async def wait():
        while not condition():
            await asyncio.sleep(0.005)

    await asyncio.wait_for(wait(), DEADLINE)


async def whole_reply(service, reply_id, tab):
    answer = await service.answer("poll", {"id": reply_id, "tab": tab, "version": None})
    return None if answer.get("gone") else answer["patches"][0][2]


def test_a_reply_runs_until_its_last_tab_has_closed_or_long_been_silent(tiny, monkeypatch):
    monkeypatch.setattr(held_replies, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(held_replies, "RELOAD_SECONDS", 0)
    service = ChatService(tiny, "", ENDLESS)

    async def main():
        reply_id = (await service.answer("ask", {**QUESTION, "tab": "first"}))["id"]
        held = service._replies._held[reply_id]
        await whole_reply(service, reply_id, "asleep")
        await service.answer("leave", {"tab": "first"})
        await soon(lambda: "first" not in held.seconds_left)
        assert not (await whole_reply(service, reply_id, "first"))["done"]  # overtaken by its farewell
        await service.answer("leave", {"tab": "asleep"})
        await soon(held.replying.ended.is_set)
        assert "its tab was closed" in (await whole_reply(service, reply_id, "new"))["note"]

        monkeypatch.setattr(held_replies, "SILENT_SECONDS", 0.05)
        reply_id = (await service.answer("ask", {**QUESTION, "tab": "crashed"}))["id"]
        await soon(service._replies._held[reply_id].replying.ended.is_set)
        assert "was not heard from" in (await whole_reply(service, reply_id, "new"))["note"]

    asyncio.run(main())


def test_a_server_that_closes_stops_its_replies(tiny):
    assert "id" in asyncio.run(ChatService(tiny, "", ENDLESS).answer("ask", QUESTION))
    eventually(lambda: is_idle(tiny))


def test_finished_replies_wait_to_be_fetched_and_the_oldest_make_room(tiny, monkeypatch):
    monkeypatch.setattr(held_replies, "LINGER_SECONDS", 0)
    service = ChatService(tiny, "", {"ignore_eos": True, "max_tokens": 50})

    async def finish():
        reply_id = (await service.answer("ask", QUESTION))["id"]
        await soon(lambda: not service._replies._held)
        return reply_id

    async def main():
        oldest = await finish()
        monkeypatch.setattr(held_replies, "MAX_UNFETCHED_BYTES", 2.5 * len(service._replies._unfetched[oldest]))
        fetched, newest = await finish(), await finish()
        await service.answer("stop", {"id": fetched, "forget": True})
        assert [await whole_reply(service, reply_id, "") for reply_id in (oldest, fetched)] == [None, None]
        assert (await whole_reply(service, newest, ""))["figures"].startswith("50 tokens")

    asyncio.run(main())


def exported(**changes):
    return json.dumps(
        {"version": 1, "title": "", "turns": [{"text": "", "files": [], "reply": {"rounds": []}} | changes]}
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (exported()[:-9], "chat.json is not a chat that was exported as JSON, or it is damaged."),
        ("[" * 100_000, "or it is damaged"),
        ("[1]", "chat.json is not a chat"),
        ('{"version": 2}', "A newer sideloop exported chat.json"),
        ('{"version": 1, "title": "", "turns": []}', "In turns: "),
        (exported(text=5), "In turns.0.text: "),
        (exported(versions={"before": [[]], "after": []}), "In turns.0.versions.before.0: "),
        (exported(files=[{"name": "a.png", "data": "http://127.0.0.1/a.png"}]), "a.png"),
        (exported(files=[{"name": "a.png", "data": "AAAA"}]), "a.png is damaged"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_exported_chat_is_refused_with_the_reason(tiny, text, reason):
    answer = asyncio.run(ChatService(tiny, "", {}).answer("import", {"name": "chat.json", "text": text}))
    assert reason in answer["error"]


def test_an_imported_scan_gets_its_thumbnails_back_from_its_pages(tiny):
    picture = json.loads((TESTS / "samples/chats/exported.json").read_bytes())["turns"][0]["files"][0]
    text = exported(files=[{"name": "scan.pdf", "text": "", "pages": [picture, {**picture, "thumbnail": "/fetched"}]}])
    answer = asyncio.run(ChatService(tiny, "", {}).answer("import", {"name": "chat.json", "text": text}))
    first, second = answer["chat"]["turns"][0]["files"][0]["pages"]
    assert first == second
    assert first["thumbnail"].startswith("data:image/jpeg;base64,")
