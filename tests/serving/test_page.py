"""The page in a real browser."""

import shutil

import pytest

from scope_flwr.local.site import LocalSite
from scope_flwr.serving.app import make_app
from tests.serving.helpers import CLASSES, TOKEN, images, listening

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
MARKUP = "<img src=x onerror=alert(1)>"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    """It fails its test if a script raises, or a request goes anywhere but to the server."""
    with browser.new_context(has_touch=True) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        ours = ("http://127.0.0.1:", "blob:", "data:")
        page.on("request", lambda one: one.url.startswith(ours) or faults.append(one.url))
        yield page
    assert not faults


def press(page, *keys):
    for key in keys:
        page.wait_for_selector("#picture[src]")
        page.keyboard.press(key)


def label_truly(page, count):
    for _ in range(count):
        press(page, str(CLASSES.index(page.inner_text("#path").split()[0]) + 1))


def stored(page, folder, purpose="teach"):
    expect(page.locator("#saved")).to_have_text("All labels saved")
    return [entry.label for entry in LocalSite(folder).entries() if entry.purpose == purpose]


def test_by_keyboard_alone_label_update_reload_and_go_back(page, site):
    with listening(make_app(site)) as port:
        page.goto(f"http://127.0.0.1:{port}")
        expect(page.locator("#guess")).to_contain_text("The model guesses")
        expect(page.locator("#path")).to_contain_text("<img src=x>")
        press(page, "+", "+")
        expect(page.locator("#zoom-fit")).to_have_text("2.3×")
        press(page, "2", "x", "1")
        assert stored(page, site)[:4] == ["down", "?", "across", ""]
        page.reload()
        expect(page.locator("#position")).to_have_text("Teach: image 4 of 20")
        press(page, "u", "u")
        assert stored(page, site)[:4] == ["down", "", "", ""]

        for keys, classes in ((["Enter", "Enter"], 4), (["Tab", "Enter"], 3)):  # Add, and remove.
            press(page, "/", *"slip", *keys)
            expect(page.locator("#classes button")).to_have_count(classes)
        press(page, "ArrowLeft", "Delete", "/")
        page.keyboard.type(MARKUP)
        press(page, "Enter", "Enter", "4")
        assert stored(page, site)[0] == MARKUP
        label_truly(page, 19)
        expect(page.locator("#stage-done")).to_contain_text("The teaching images are done")
        press(page, "n")
        expect(page.locator("#position")).to_contain_text("Check: image 1 of")
        expect(page.locator("#guess")).to_contain_text("hidden")
        label_truly(page, 20)

        page.keyboard.press("m")
        expect(page.locator("#check")).to_contain_text("has not been checked")
        for _ in range(12):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.id") == "accuracy":
                break
        page.keyboard.type("80\n")
        expect(page.locator("#check")).to_contain_text("Measured on 20 random images")
        page.reload()
        expect(page.locator("#accuracy")).to_have_value("80")
        expect(page.locator("#versions li").first).to_contain_text("Taught by 20, checked on 20")
        assert MARKUP in LocalSite(site).model.classes and not page.locator("img[src=x]").count()

        page.get_by_role("button", name="Go back to").press("Enter")
        expect(page.locator("#versions li").last).to_contain_text("In use")
        assert LocalSite(site).model.classes == list(CLASSES) and all(stored(page, site))


def test_labels_given_while_the_server_is_down_arrive_later(page, site):
    app = make_app(site)
    with listening(app) as port:
        page.goto(address := f"http://127.0.0.1:{port}", wait_until="networkidle")
    press(page, "3", "2")
    expect(page.locator("#saved")).to_contain_text("2 labels kept in this browser")
    context = page.context
    page.close()
    with listening(app, port):
        (page := context.new_page()).goto(address)
        assert stored(page, site)[:3] == ["plain", "down", ""]


def test_on_a_tablet_sign_in_label_findings_and_try_an_image(page, findings_site, tmp_path):
    site = shutil.copytree(findings_site, tmp_path / "site")
    page.set_viewport_size({"width": 768, "height": 1024})
    with listening(make_app(site, token=TOKEN)) as port:
        page.goto(f"http://127.0.0.1:{port}")
        page.fill("#token", "wrong")
        page.tap("#sign-in button")
        expect(page.locator("#problem")).to_contain_text("not this server's token")
        page.fill("#token", TOKEN)
        page.tap("#sign-in button")

        page.wait_for_selector("#picture[src]")
        for name in ("red", "blue"):
            page.get_by_role("button", name=name).tap()
        page.reload()
        page.wait_for_selector("#picture[src]")
        page.get_by_role("button", name="Save these findings").tap()
        press(page, "Enter")
        first, second, *_ = stored(page, site)
        assert (set(first.split("|")), second) == ({"red", "blue"}, "none")
        assert page.evaluate("document.documentElement.scrollWidth") <= 768

        files = {MARKUP: images(1)[0], "broken.png": b"junk"}
        sent = [{"name": n, "mimeType": "image/png", "buffer": data} for n, data in files.items()]
        page.set_input_files("#files", sent)
        expect(page.locator(".answer")).to_contain_text(MARKUP)
        expect(page.locator("#answers .bad")).to_contain_text("broken.png cannot be read")
        assert page.locator(".answer img").evaluate("image => image.naturalWidth") > 0
        page.get_by_role("link", name="Drift").tap()
        expect(page.locator("#drift-counts")).to_contain_text("None yet")


def test_a_run_says_how_to_get_the_rest_and_masks_show_their_overlay(page, finished, mask_site):
    image = {"name": "a.png", "mimeType": "image/png", "buffer": images(1)[0]}
    for folder, answer, instead in [
        (finished.path, "Confidence", "not yet your site's own"),
        (mask_site, "Share of the image", "nothing to label"),
    ]:
        with listening(make_app(folder)) as port:
            page.goto(f"http://127.0.0.1:{port}")
            expect(page.locator("#drop")).to_be_visible()
            page.set_input_files("#files", image)
            expect(page.locator(".answer")).to_contain_text(answer)
            page.keyboard.press("l")
            expect(page.get_by_text(instead)).to_be_visible()
