"""The page, in a real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.serving import HELLO, Server
from support.tiny import write_model
from tokenizers import Tokenizer

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    # No name resolves, so the browser's own background requests go nowhere.
    flags = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


def test_a_race(browser, server, plain, draft):
    page, requested = browser.new_page(), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(server.url)
    page.fill("#prompt", "Hello")
    page.fill("#tokens", "40")
    page.click("#race")
    expect(page.locator("#verdict")).to_contain_text("The same text, at", timeout=30_000)
    for lane in ("speculative", "plain"):
        assert page.text_content(f"#{lane} .text") == plain.chat(HELLO, max_tokens=40).text
    colours = "all => new Set(all.map(it => getComputedStyle(it).backgroundColor)).size"
    assert page.eval_on_selector_all("#speculative .text span", colours) >= 3
    assert page.eval_on_selector_all("#plain .text span", colours) == 1
    expect(page.locator("#legend")).to_contain_text(f"drafted by {draft}")
    assert all(url.startswith(server.url) for url in requested)


def test_markup_stays_text_and_a_key_is_asked_for(browser, tmp_path):
    folder = write_model(tmp_path, vocab_size=259)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([MARKUP])
    tokenizer.save(str(folder / "tokenizer.json"))
    with Server(folder, "--api-key=sesame") as server:
        page = browser.new_page()
        biased = {"logit_bias": {"258": 100}}
        page.route(
            "**/completions",
            lambda route: route.continue_(post_data=route.request.post_data_json | biased),
        )
        page.goto(server.url)
        expect(page.locator("#error")).to_contain_text("API key")
        page.fill("#key", "sesame")
        page.fill("#tokens", "2")
        page.click("#generate")
        expect(page.locator("#speculative .text")).to_have_text(MARKUP * 2)
        assert (page.locator("img, b").count(), page.title()) == (0, "draftline")
        page.close()


def test_a_keep_alive_comment_is_skipped(browser, server):
    def after_a_comment(route):
        response = route.fetch()
        route.fulfill(response=response, body=": keep-alive\n\n" + response.text())

    page = browser.new_page()
    page.route("**/completions", after_a_comment)
    page.goto(server.url)
    page.fill("#tokens", "4")
    page.click("#race")
    expect(page.locator("#verdict")).to_contain_text("The same text, at", timeout=30_000)
    page.close()


def test_a_conversation(browser, server, plain):
    def send(text):
        page.fill("#prompt", text)
        page.click("#generate")
        expect(page.locator("#prompt")).to_have_value("", timeout=30_000)
        return page.text_content("#speculative .text")

    page = browser.new_page()
    page.goto(server.url)
    page.fill("#tokens", "8")
    first = send(MARKUP)
    history = [{"role": "user", "content": MARKUP}, {"role": "assistant", "content": first}]
    assert send("Hello") == plain.chat([*history, *HELLO], max_tokens=8).text
    assert page.locator("#history p").all_text_contents() == [MARKUP, first, "Hello"]
    assert not page.locator("img, b").count()
    page.click("#clear")
    assert send("Hello") == plain.chat(HELLO, max_tokens=8).text
    page.close()
