"""Reading images as people have them, and the servers and views that take them."""

import base64
import contextlib
import http.server
import io
import json
import os
import struct
import threading
import zlib

import gradio
import httpx
import numpy as np
import openai
import pillow_heif
import pytest
import torch
from PIL import Image

import sideloop
from chat_page import launched
from sideloop import compat
from sideloop.gradio import to_messages
from sideloop.hosting import Access, Caller
from sideloop.notebook import ChatWidget
from sideloop_apps import cli
from sideloop_apps.server import create_app
from sideloop_apps.services import wire
from sideloop_engine.protocol import limits
from sideloop_engine.vision.images import ImagePolicy
from support import eventually, running_app, share
from tiny_vision import TinyVision, data_url, disc, noise, saved, turn

SHORT = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0}
CLEAN = disc().crop((50, 0, 400, 200))  # off centre, so that no turn or flip maps it to itself


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return TinyVision(tmp_path_factory.mktemp("llava"), "llava").folder


@pytest.fixture(scope="module")
def seer(folder):
    yield from share(folder, allowed_media_domains=["127.0.0.1"])


def read(source):
    return ImagePolicy(None).reader().read("The image", source).to_pil()


def turned(orientation, undo):
    (exif := Image.Exif())[0x0112] = orientation
    return saved(CLEAN.transpose(undo), "JPEG", exif=exif, quality=95)


def heic(image, orientation=1):
    (exif := Image.Exif())[0x0112] = orientation
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=90, exif=exif.tobytes())
    return file.getvalue()


def see_through():
    """Black where it is transparent, as many programs leave it."""
    pixels = np.array(CLEAN.convert("RGBA"))
    pixels[(pixels == 255).all(-1)] = 0
    return Image.fromarray(pixels)


def palette(colours, **options):
    image = Image.frombytes("P", CLEAN.size, (np.array(CLEAN)[..., 1] == 0).astype(np.uint8).tobytes())
    image.putpalette(colours)
    return saved(image, **options)


PIXELS = np.array(CLEAN)
EXACT = {
    "PNG with transparency": lambda: saved(see_through()),
    "palette": lambda: palette([255, 255, 255, 255, 0, 0]),
    "palette with transparency": lambda: palette([0, 0, 0, 255, 0, 0], transparency=0),
    "CMYK": lambda: saved(CLEAN.convert("CMYK"), "TIFF"),
    "WebP": lambda: saved(see_through(), "WEBP", lossless=True),
    "animated GIF": lambda: saved(CLEAN, "GIF", save_all=True, append_images=[CLEAN.rotate(90)]),
    "BMP": lambda: saved(CLEAN, "BMP"),
    "open file": lambda: io.BytesIO(saved(CLEAN)),
    "memoryview": lambda: memoryview(saved(CLEAN)),
    "data URL": lambda: data_url(CLEAN),
    "data URL, wrapped and unpadded": lambda: "DATA:;base64," + base64.encodebytes(saved(CLEAN)).decode().strip("=\n"),
    "array": lambda: PIXELS,
    "array of int64": lambda: PIXELS.astype(np.int64),
    "array of uint16": lambda: PIXELS.astype(np.uint16),
    "array of fractions": lambda: PIXELS / 255,
    "array with alpha": lambda: np.array(see_through()),
    "tensor, channels first": lambda: (torch.tensor(PIXELS).permute(2, 0, 1) / 255).requires_grad_(),
}
LOSSY = {
    "JPEG turned left": lambda: turned(6, Image.Transpose.ROTATE_90),
    "JPEG turned right": lambda: turned(8, Image.Transpose.ROTATE_270),
    "JPEG mirrored": lambda: turned(2, Image.Transpose.FLIP_LEFT_RIGHT),
    "JPEG that PIL has opened": lambda: Image.open(io.BytesIO(turned(3, Image.Transpose.ROTATE_180))),
    "a phone's HEIC": lambda: heic(CLEAN),
    "HEIC turned left": lambda: heic(CLEAN.transpose(Image.Transpose.ROTATE_90), orientation=6),
    "CMYK JPEG": lambda: saved(CLEAN.convert("CMYK"), "JPEG", quality=95),
    "JPEG with damaged EXIF": lambda: saved(CLEAN, "JPEG", exif=b"Exif\0\0nonsense", quality=95),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_ordinary_image_gives_the_same_answer_as_a_clean_one(name, seer):
    assert read(EXACT[name]()) == CLEAN
    assert (
        seer.generate("Hi", images=[EXACT[name]()], **SHORT).logprobs
        == seer.generate("Hi", images=CLEAN, **SHORT).logprobs
    )


@pytest.mark.parametrize("name", LOSSY)
def test_a_jpeg_comes_out_upright_and_in_its_colours(name):
    assert np.abs(np.array(read(LOSSY[name]()), int) - PIXELS).mean() < 2


def test_greys_of_any_depth():
    grey = CLEAN.convert("L")
    deep = np.array(grey).astype(np.uint16) * 257
    for source in (
        saved(grey),
        saved(grey.convert("LA")),
        saved(Image.fromarray(deep)),
        deep,
        np.array(grey)[..., None],
    ):
        assert read(source) == grey.convert("RGB")


def test_every_form_of_part_means_the_same(seer, tmp_path):
    CLEAN.save(path := tmp_path / "a picture.png")
    expected, url = seer.generate("Hi", images=[path], **SHORT).logprobs, data_url(CLEAN)
    for part in [
        {"type": "image", "image": str(path)},
        {"type": "image", "path": path},
        {"type": "image", "url": url},
        {"type": "image", "base64": url.partition(",")[2]},
        {"type": "image_pil", "image_pil": CLEAN},
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "input_image", "image_url": url},
        {"type": "image"},
    ]:
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]
        before = repr(messages)
        assert seer.generate(messages, images=None if len(part) > 1 else [CLEAN], **SHORT).logprobs == expected
        assert repr(messages) == before
    assert seer.generate("", images=CLEAN, **SHORT).logprobs == seer.generate([turn(CLEAN)], **SHORT).logprobs


def claiming(width, height):
    """A PNG whose header claims a size."""
    content = saved(CLEAN)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (lambda: saved(noise(), "JPEG")[:900], "damaged or cut short"),
        (lambda: saved(noise())[:900], "damaged or cut short"),
        (lambda: b"", "not an image in one of these formats: JPEG, PNG"),
        (lambda: saved(CLEAN, "EPS"), "not an image"),
        (lambda: __file__, r"test_images.py\) is damaged, or is not an image"),
        (lambda: "no such.png", "'no such.png', cannot be read: No such file"),
        (lambda: os.path.dirname(__file__), "not a regular file"),
        (lambda: "data:image/png;base64,abcde", "base64 is damaged"),
        (lambda: claiming(9000, 9000), "9,000 by 9,000.* 67,108,864 pixels"),
        (lambda: claiming(90_000, 90_000), "too many pixels"),
        (lambda: [CLEAN] * 65, "more than 64 images"),
        (lambda: np.zeros((5, 0, 3)), "from 1 to"),
        (lambda: np.zeros((7, 7, 7)), r"shape \(7, 7, 7\)"),
        (lambda: np.full((7, 7), -2.0), "before any normalizing"),
        (lambda: np.full((7, 7), np.nan), "values from nan"),
        (lambda: noise(900, 2), "900 by 2.*200 times"),
        (lambda: [5], r"images\[0\] must be a PIL image"),
        (lambda: "http://localhost/cat.png", "'localhost', which is not among allowed_media_domains"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_the_call(seer, images, message):
    with pytest.raises(sideloop.InvalidRequestError, match=message):
        seer.stream("Hi", images=images())


def test_what_is_wrong_with_the_prompt_as_a_whole_is_refused(seer, tiny, folder, load, monkeypatch):
    def refused(message, handle, *arguments, **settings):
        with pytest.raises(sideloop.InvalidRequestError, match=message):
            handle.stream(*arguments, **settings)

    refused("is an image, and this model reads only text", tiny, "Hi", images=[CLEAN])
    refused(
        "1 image parts without an image, and images= has 0", seer, [{"role": "user", "content": [{"type": "image"}]}]
    )
    refused("too long.* for images", load(folder, max_model_len=40), "Hi", images=[CLEAN] * 2)
    monkeypatch.setattr(limits, "MAX_PROMPT_PIXELS", 100_000)
    refused("100,000 pixels together", seer, [turn(CLEAN), turn(CLEAN)])
    assert tiny.generate("Hi", images=[], max_tokens=1).finished


@pytest.fixture
def site():
    """A web server of our own, and the paths that it has been asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moves = {"/moved": "/cat.png", "/loop": "/loop", "/away": f"http://localhost:{server.server_port}/cat.png"}
            self.send_response(302 if self.path in moves else 200 if self.path == "/cat.png" else 404)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(saved(CLEAN))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_the_server_takes_data_and_listed_urls_and_never_a_path(seer, site, tmp_path):
    (url, asked), path = site, tmp_path / "private.png"
    CLEAN.save(path)
    expected = seer.generate("Hi", images=CLEAN, max_tokens=6).text
    with (
        running_app(create_app(seer)) as port,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-") as client,
    ):

        def ask(source, part=None):
            content = [part or {"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "Hi"}]
            messages = [{"role": "user", "content": content}]
            return client.chat.completions.create(model="", messages=messages, max_tokens=6).choices[0].message.content

        assert ask(data_url(CLEAN)) == ask(f"{url}/moved") == expected
        assert ask(data_url(noise(1700, 1700)))  # over 8 MB, as photos are
        asked.clear()
        for source, message in [
            (f"{url}/away", "'localhost', which is not among"),
            (url.replace("127.0.0.1", "127.0.0.1@localhost") + "/cat.png", "'localhost', which is not among"),
            (f"{url}/loop", "redirects more than"),
            (f"{url}/missing", "answered 404"),
            (str(path), "local files are not read"),
            (path.as_uri(), "local files are not read"),
            (None, "must be a data URL"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                ask(source)
        assert "/cat.png" not in asked
        for key in ("image", "image_pil", "url", "path"):
            with pytest.raises(openai.BadRequestError, match="local files are not read"):
                ask(None, {"type": "image", key: str(path)})


def test_the_other_services_and_gradio_read_no_path_either(seer, tmp_path):
    def generate(body):
        return seer.generate(**wire.read_request(seer, json.dumps(body).encode(), Caller("127.0.0.1"), Access()))

    CLEAN.save(path := tmp_path / "private.png")
    body = {"prompt": "Hi", "images": [data_url(CLEAN)], **SHORT}
    assert generate(body).text == seer.generate("Hi", images=path, **SHORT).text
    with pytest.raises(sideloop.InvalidRequestError, match="local files are not read"):
        generate(body | {"images": [str(path)], "allow_local_images": True})
    with pytest.raises(sideloop.InvalidRequestError, match="not uploaded"):
        to_messages([], {"text": "Hi", "files": [str(path)]})


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_chat_page_fetches_no_url_and_opens_no_path(seer, site, tmp_path, is_nested):
    CLEAN.save(path := tmp_path / "private.png")
    with gradio.Blocks(analytics_enabled=False) if is_nested else contextlib.nullcontext() as outer:
        page = sideloop.gradio.chat_interface(seer, max_tokens=2)
    (event,) = (outer or page).fns
    (front_end,) = (block._id for block in page.blocks.values() if isinstance(block, gradio.HTML))

    def send(*data):
        httpx.post(f"{url}gradio_api/queue/join", json={"data": data, "fn_index": event, "session_hash": "one"})
        return httpx.get(f"{url}gradio_api/queue/data", params={"session_hash": "one"}).text

    with launched(outer or page) as url:
        usual = [{"text": "Hi", "files": []}, None, "", 0, 1, 2]
        assert '"success":true' in send(*usual)
        file = {"path": f"{site[0]}/cat.png", "meta": {"_type": "gradio.FileData"}}
        for place in (0, 2, 3, 4, 5):
            assert "fetches no URL" in send(*usual[:place], {"text": "Hi", "files": [file]}, *usual[place + 1 :])
        for named in (file["path"], str(path)):
            assert '"success":false' in send({"text": "Hi", "files": [{"path": named}]}, *usual[1:])
            question = {"turns": [{"text": "Hi", "files": [{"name": "cat.png", "data": named}]}], "settings": {}}
            body = {"component_id": front_end, "fn_name": "call", "session_hash": "one"}
            answer = httpx.post(
                f"{url}gradio_api/component_server", json=body | {"data": {"method": "ask", "argument": question}}
            )
            assert answer.json()["error"].startswith("cat.png ")


def test_the_widget_sends_uploads_and_retries_with_them(seer):
    widget, expected = ChatWidget(seer, max_tokens=6), seer.generate("Hi", images=CLEAN, max_tokens=6)

    def attach(name, content):
        argument = {"name": name, "data": base64.b64encode(content).decode()}
        return widget._view.receive({"method": "attach", "argument": argument})

    with pytest.raises(sideloop.InvalidRequestError, match=r"^<b>\.png is damaged"):
        attach("<b>.png", b"?")
    widget._view.receive({"method": "ask", "argument": {"text": "Hi", "files": [attach("cat.png", saved(CLEAN))]}})
    eventually(lambda: len(widget.conversation.messages) == 2)
    assert widget.conversation.messages[1]["content"] == expected.text
    assert widget.retry().result().token_ids == expected.token_ids
    eventually(lambda: widget._view.saved["text/html"].count("<img") == 1)
    assert len(widget.conversation.messages) == 2


def test_compat_and_the_command(seer, folder, tmp_path, capsys):
    expected, params = (
        seer.generate("Hi", images=CLEAN, max_tokens=6),
        compat.SamplingParams(temperature=0, max_tokens=6),
    )
    llm = compat.LLM(str(folder), limit_mm_per_prompt={"image": 2})
    with llm.handle:
        prompt = {"prompt": expected.prompt, "multi_modal_data": {"image": CLEAN}}
        assert list(llm.generate(prompt, params)[0].outputs[0].token_ids) == expected.token_ids
        assert list(llm.chat([turn(CLEAN, "Hi")], params)[0].outputs[0].token_ids) == expected.token_ids
        with pytest.raises(sideloop.InvalidRequestError, match="no video or audio"):
            llm.generate(prompt | {"multi_modal_data": {"video": CLEAN}})
    CLEAN.save(path := tmp_path / "cat.png")
    capsys.readouterr()
    assert (
        cli.main(["run", "Hi", "-m", str(folder), "--image", str(path), "--max-tokens", "6", "--no-speculative"]) == 0
    )
    assert capsys.readouterr().out == expected.text + "\n"
