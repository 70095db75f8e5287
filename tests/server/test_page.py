"""The page at /, in headless Chromium."""

import io
import json
import shutil
import time

import pytest

from tests.server.conftest import Local

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHAT = "/v1/chat/completions"
ANSWER = "<think>Let me see.</think>It is **bold**.\n\n```python\nprint('<b>')\n```\n\n| a |\n|---|\n| 1 |"
MARKUP = (
    "<img src=x onerror=alert(1)> <script>alert(2)</script> <pre><b>raw</b>\n\n"
    "[link](javascript:alert(3)) ![picture](https://site.example/a.png)"
)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        # No name resolves, so even a broken page reaches nothing but the test's server.
        yield driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def visit(browser):
    """Opens a server's page. It must raise no error, break no rule of its policy, and call no other address."""
    faults = []
    contexts = []

    def open_page(server, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.requests = []
        page.on("request", lambda request: page.requests.append(request))
        page.on("request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def say(page, text):
    """By keyboard. Returns the answer, once it has ended."""
    count = page.locator("article.assistant").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return ended(page.locator("article.assistant").nth(count))


def ended(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def last_body(page):
    return [request.post_data_json for request in page.requests if request.method == "POST"][-1]


def test_an_answer_has_markdown_code_and_folded_reasoning_and_outlives_a_reload(local, visit):
    local.script = ANSWER
    page = visit(local, permissions=["clipboard-read", "clipboard-write"])
    answer = say(page, "Hello")
    for _ in range(2):
        expect(answer.locator("strong")).to_have_text("bold")
        expect(answer.locator("pre .hljs-string")).to_have_text("'<b>'")
        expect(answer.locator("td")).to_have_text("1")
        expect(answer.get_by_text("Let me see.")).to_be_hidden()
        answer.locator("summary").press("Enter")
        expect(answer.get_by_text("Let me see.")).to_be_visible()
        page.reload()
    answer.locator(".code").get_by_text("Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "print('<b>')\n"
    say(page, "More")
    assert [message["role"] for message in last_body(page)["messages"]] == ["user", "assistant", "user"]


def test_no_text_becomes_markup(local, visit):
    local.script = MARKUP
    page = visit(local)
    answer = say(page, MARKUP)
    expect(page.locator("article.user .text")).to_have_text(MARKUP)
    expect(answer).to_contain_text("<script>alert(2)</script> <pre><b>raw</b>")
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)
    assert answer.locator("a[href]").evaluate_all("links => links.map(a => a.href)") == ["https://site.example/a.png"]
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_retry_and_edit_replace_the_last_turn_and_branch_from_an_earlier_one(local, visit):
    local.script = "One"
    page = visit(local)
    answer = say(page, "First")
    local.script = "Two"
    page.get_by_text("Retry").click()
    expect(ended(answer).locator(".markdown")).to_have_text("Two")
    say(page, "Second")
    page.get_by_text("Edit").first.click()
    page.get_by_label("Edited message").fill("Changed")
    page.keyboard.press("Enter")
    ended(answer)
    assert last_body(page)["messages"] == [{"role": "user", "content": "Changed"}]
    expect(page.locator("#conversations .title")).to_have_text(["Changed", "First"])

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete Changed").click()
    page.get_by_role("button", name="First", exact=True).click()
    page.reload()
    expect(page.locator("article")).to_have_count(4)
    expect(page.locator("#conversations .title")).to_have_text(["First"])


def test_escape_stops_the_engine_and_the_live_view_follows_it(local, visit, monkeypatch):
    local.script = "word " * 90
    scheduler = local.session.scheduler
    step = scheduler.step

    def slow_step():
        time.sleep(0.1)
        step()

    monkeypatch.setattr(scheduler, "step", slow_step)
    monkeypatch.setattr(scheduler, "speculator", None)  # with drafts, a step would give several tokens
    page = visit(local)
    expect(page.locator("#map-shape")).to_contain_text("2 layers (down) of 6 experts")
    resting_map = page.locator("#map").screenshot()
    page.keyboard.type("Hi\n")
    expect(page.locator("#queue")).to_have_text("1 · 0")
    expect(page.locator("#time-cpu")).to_contain_text("ms")
    assert 0 < float(page.locator("#speed").inner_text()) <= 10
    assert page.locator("#map").screenshot() != resting_map
    (request,) = scheduler.running
    page.keyboard.press("Escape")
    expect(ended(page.locator("article.assistant"))).to_contain_text("Stopped")
    expect(page.locator("#queue")).to_have_text("0 · 0")
    assert request.made < len(local.script)


def test_settings_and_pictures_reach_the_request_and_a_refusal_is_shown(local, visit):
    from PIL import Image

    page = visit(local)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most new tokens").fill("3")
    page.get_by_label("Thinking").select_option("off")
    page.get_by_text("Done").click()
    page.reload()
    picture = io.BytesIO()
    Image.new("RGB", (3136, 100), "red").save(picture, "png")
    page.locator("#picture-files").set_input_files(
        [
            {"name": "a.png", "mimeType": "image/png", "buffer": picture.getvalue()},
            {"name": "b.png", "mimeType": "image/png", "buffer": b"no picture"},
        ]
    )
    expect(page.locator("#notice")).to_contain_text("b.png is not a picture")
    answer = say(page, "a" * 600)
    expect(page.get_by_alt_text("Your picture")).to_have_js_property("naturalWidth", 1568)
    expect(answer.locator(".error")).to_have_text(json.loads(local.send(CHAT, last_body(page))[1])["error"]["message"])
    body = last_body(page)
    assert (body["temperature"], body["max_tokens"]) == (0, 3)
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert "top_p" not in body
    system, user = body["messages"]
    assert system == {"role": "system", "content": "Be brief"}
    assert user["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


def test_a_phone_in_the_dark_with_a_key(talker, visit):
    server = Local(talker[0], api_key="secret", device="cpu", moe_backend="torch")
    server.script = ANSWER + "\n\n" + "long" * 40
    try:
        assert server.send("/live")[0] == 401
        page = visit(server, viewport={"width": 360, "height": 700}, color_scheme="dark")
        page.get_by_label("API key", exact=True).fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("refused")
        page.keyboard.type("secret \n")
        expect(page.locator("#model-name")).to_have_text("tiny")
        expect(say(page, "Hello").locator("strong")).to_have_text("bold")
        assert not [request for request in page.requests if request.url.endswith("/live")]  # it is out of sight
        expect(page.locator("body")).to_have_css("background-color", "rgb(21, 24, 29)")
        for view in ("History", "Live", "Chat", "Connect"):
            page.get_by_role("link", name=view).press("Enter")
            expect(page.locator(f"#{view.lower()}")).to_be_visible()
            panes = page.locator("html, main > section, #messages")
            assert panes.evaluate_all("panes => panes.every(pane => pane.scrollWidth <= pane.clientWidth)")
        commands = page.locator("#connect pre").all_inner_texts()
        assert len(commands) == 4
        assert all(server.url in command and "secret" not in command for command in commands)
    finally:
        server.close()
