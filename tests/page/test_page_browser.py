"""The page in headless Chromium, and who gets in."""

import http.client
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest
from labelling import KINDS, on_disk, open_session, write_stripes

playwright = pytest.importorskip("playwright.sync_api")
serving = pytest.importorskip("werkzeug.serving")
pytest.importorskip("waitress")

from timm_hybrids.page.app import HOST, Access, make_app  # noqa: E402
from timm_hybrids.page.server import listen  # noqa: E402

expect = playwright.expect
PATIENCE = 90_000  # Milliseconds, for a machine that runs other tests too.
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("needs Debian's package chromium")
    with playwright.sync_playwright() as driver:
        context = driver.chromium.launch(executable_path=executable).new_context()
        context.set_default_timeout(PATIENCE)
        yield context


class Tab:
    def __init__(self, page):
        self.page = page
        self.press = page.keyboard.press

    def card(self, row):
        return self.page.locator(f'.card[data-row="{row}"]')

    def cursor(self):
        return int(self.page.locator(".card.cursor").get_attribute("data-row"))

    def settle(self, key):
        """Presses a key for the image under the cursor, and gives its row once that is done."""
        row = self.cursor()
        self.press(key)
        self.page.wait_for_selector("[data-status=saving]", state="detached")
        return row

    def add_classes(self, *names):
        self.press("n")
        for name in names:
            self.page.keyboard.type(name)
            self.press("Enter")
        expect(self.page.locator("#classes li").last).to_contain_text(names[-1])
        self.press("Escape")


@pytest.fixture
def visit(browser):
    """Opens a tab. No script of it may fail, and it may ask no one but the server for anything."""
    faults = []

    def open_tab(address):
        page = browser.new_page()
        origin = f"http://{urlsplit(address).netloc}/"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(address)
        page.wait_for_selector(".card, #empty h2")
        return Tab(page)

    yield open_tab
    for page in browser.pages:
        page.close()
    assert faults == []


@pytest.fixture
def serve():
    """The page of a folder from this process, where nothing is learnt."""
    with ExitStack() as stack:

        def start(root, *classes):
            listener = stack.enter_context(listen(0))
            access = Access(port=listener.getsockname()[1])
            app = make_app(open_session(root, *classes), access)
            server = serving.make_server(HOST, 0, app, threaded=True, fd=listener.fileno())
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return access

        yield start


@pytest.fixture
def tab_on(serve, visit):
    def open_tab(root, *classes):
        access = serve(root, *classes)
        return visit(access.address(access.token))

    return open_tab


@contextmanager
def command(root):
    # Without the collector, the imports take a third less.
    code = """if True:
        import gc, signal
        gc.disable()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        import timm_hybrids.__main__
    """
    words = [sys.executable, "-c", code, "label", root, "--no-browser"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[0-9a-f]{32}/", address)
            yield process, address
        finally:
            process.kill()


@pytest.mark.slow
def test_from_an_unlabelled_folder_to_a_model(visit, cli, tmp_path):
    root = write_stripes(tmp_path / "stripes", 40)
    with command(root) as (process, address):
        tab = visit(address)
        page = tab.page
        tab.add_classes(*KINDS)
        for _ in range(12):
            tab.settle("12"[tab.cursor() % 2])
        for _ in range(11):
            page.wait_for_selector("[data-guesses=current] .cursor[data-status=guessed]")
            tab.settle("Enter")
        wrong = tab.settle("21"[tab.cursor() % 2])
        assert [row for row, label in on_disk(root).items() if label != KINDS[row % 2]] == [wrong]

        tab.press("d")
        expect(page.locator("[data-status=doubted]")).to_contain_text(f"Likelier{KINDS[wrong % 2]}")
        assert tab.settle("Enter") == wrong
        tab.press("m")
        expect(page.locator(".card")).to_have_count(40)
        assert int(page.locator(".card").nth(1).get_attribute("data-row")) % 2 == wrong % 2
        tab.press("l")
        expect(page.locator(".card")).to_have_count(12)
        tab.press("a")
        tab.settle("Enter")
        expect(page.locator("#score strong")).to_have_text("100%")

        tab.press("v")
        page.wait_for_selector("#save-folder:focus")
        tab.press("Enter")
        expect(page.locator("#saved")).to_be_visible()
        _, *words = shlex.split(page.inner_text("#predict-command"))
        weights = tmp_path / "stripes-model/model.safetensors"
        written = weights.stat().st_ino
        tab.press("Enter")
        expect(page.locator("#question")).to_contain_text("Replace what is there?")
        assert weights.stat().st_ino == written
        page.get_by_role("button", name="Replace").click()
        expect(page.locator("#question")).to_be_hidden()
        expect(page.locator("#saved")).to_be_visible()
        assert weights.stat().st_ino != written

        process.send_signal(signal.SIGINT if sys.platform != "win32" else signal.SIGTERM)
        out, err = process.communicate(timeout=60)
    if sys.platform != "win32":
        assert (process.returncode, out) == (0, "")
        assert err.splitlines()[1:] == ["Stopped. 36 of 40 images have a label."]
    assert [row["label"] for row in cli.json(*words)["predictions"]] == [*KINDS] * 20


def test_a_kill_loses_no_label_that_was_shown_as_done(visit, tmp_path):
    with command(write_stripes(tmp_path)) as (process, address):
        tab = visit(address)
        tab.add_classes("a")
        done = [tab.settle("1") for _ in range(3)]
        process.kill()
        process.wait()
        late = tab.settle("1")
        expect(tab.page.locator(".banner")).to_contain_text("The command has stopped")
        expect(tab.card(late)).to_have_attribute("data-status", "unlabelled")
        # The pipes close only once the learning process has ended too.
        process.communicate(timeout=90)
    assert on_disk(tmp_path) == dict.fromkeys(done, "a")


def test_selecting_skipping_enlarging_and_undoing_over_a_reload(tab_on, tmp_path):
    tab = tab_on(write_stripes(tmp_path), "a", "b")
    rows = [int(card.get_attribute("data-row")) for card in tab.page.locator(".card").all()]
    tab.press("Shift+ArrowRight")
    tab.settle("1")
    tab.settle("s")
    tab.press("e")
    expect(tab.page.locator("#viewer-facts")).to_have_text("16 × 16")
    tab.settle("2")
    assert on_disk(tmp_path) == {rows[0]: "a", rows[1]: "a", rows[3]: "b"}

    tab.page.reload()
    expect(tab.card(rows[2])).to_have_attribute("data-status", "skipped")
    expect(tab.card(rows[3])).to_contain_text("✓b")
    tab.press("z")
    tab.press("z")
    expect(tab.card(rows[2])).to_have_attribute("data-status", "unlabelled")
    assert on_disk(tmp_path) == {rows[0]: "a", rows[1]: "a"}


def test_classes_are_chosen_renamed_and_merged_by_keyboard(tab_on, tmp_path):
    tab = tab_on(write_stripes(tmp_path), "ant", "bee")
    first = tab.settle("1")
    tab.press("c")
    tab.press("b")
    second = tab.settle("Enter")
    tab.page.get_by_label("Show, rename or merge bee").press("Enter")
    tab.page.get_by_role("button", name="Rename…").press("Enter")
    tab.page.keyboard.type("wasp\n")
    expect(tab.page.locator("#question")).to_be_hidden()
    assert on_disk(tmp_path) == {first: "ant", second: "wasp"}
    tab.page.get_by_label("Show, rename or merge ant").press("Enter")
    tab.page.get_by_role("button", name="Merge into").press("Enter")
    tab.page.keyboard.type("w\n")
    expect(tab.page.locator("#classes bdi")).to_have_text(["wasp"])
    assert on_disk(tmp_path) == {first: "wasp", second: "wasp"}


def test_two_tabs_neither_overwrite_nor_undo_each_other(tab_on, visit, tmp_path):
    first = tab_on(write_stripes(tmp_path), "a", "b")
    second = visit(first.page.url)
    second.page.route(re.compile("/state"), lambda route: route.abort())  # It falls behind.
    contested = first.settle("1")
    assert second.settle("2") == contested
    expect(second.page.locator("#toast")).to_contain_text("became a in another tab")
    second.page.unroute_all()
    expect(second.card(contested)).to_have_attribute("data-status", "labelled")
    other = second.settle("2")
    assert on_disk(tmp_path) == {contested: "a", other: "b"}
    first.press("z")
    expect(first.card(contested)).to_have_attribute("data-status", "unlabelled")
    assert on_disk(tmp_path) == {other: "b"}


def test_a_spreadsheet_saves_its_older_copy(tab_on, tmp_path):
    table = write_stripes(tmp_path, 6) / "labels.csv"
    opened = 'note;file;label\r\n"x;y";00.png;a\r\n007;gone.png;a\r\n'
    table.write_bytes(opened.encode())
    tab = tab_on(tmp_path)
    row = tab.settle("1")
    edited = opened.replace("00.png;a", "00.png;b")
    table.write_bytes(edited.encode())
    expect(tab.page.locator(".banner")).to_contain_text("Put back 1 label")
    expect(tab.page.locator("#classes bdi")).to_have_text(["a", "b"])
    assert table.read_bytes() == f"{edited};0{row}.png;a\r\n".encode()


def test_class_folders_are_labels_and_no_image_is_touched(tab_on, tmp_path):
    write_stripes(tmp_path, 8, "{kind}/{row}.png")
    images = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    before = on_disk(tmp_path)
    tab = tab_on(tmp_path)
    expect(tab.page.locator("#empty")).to_contain_text("Every image has a label")
    tab.page.get_by_label("Show, rename or merge down").press("Enter")
    tab.press("Enter")
    expect(tab.page.locator(".card")).to_have_count(4)
    row = tab.settle("1")
    assert on_disk(tmp_path) == before | {row: "across"}
    assert images == {path: path.read_bytes() for path in tmp_path.rglob("*.png")}


@pytest.mark.skipif(sys.platform == "win32", reason="such names are not allowed")
def test_names_and_labels_stay_text(tab_on, tmp_path):
    markup = "<img class=made src=x>\"'&"
    tab = tab_on(write_stripes(tmp_path / markup, 2, markup + "{row}.png"))
    tab.add_classes(markup)
    row = tab.settle("1")
    expect(tab.card(row)).to_contain_text(markup)
    expect(tab.card(1 - row)).to_contain_text(f"{markup}{1 - row}.png")
    expect(tab.page.locator("h1")).to_have_text(markup)
    assert not tab.page.locator(".made").count()
    assert on_disk(tmp_path / markup) == {row: markup}


def get(access, path, body=None, **headers):
    connection = http.client.HTTPConnection(HOST, access.port)
    headers = {"Content-Type": "application/json"} | headers
    connection.request("POST" if body else "GET", path, body, headers)
    with connection.getresponse() as response:
        return response


def test_only_its_user_gets_in(serve, tmp_path):
    access = serve(write_stripes(tmp_path), "a")
    home = f"/{access.token}/"
    label = '{"changes": [{"row": 0, "label": "a", "seen": null}]}'
    for path in ("", "state", "static/main.js", "thumbnail/0", "image/0"):
        assert get(access, home + path).status == 200
        assert get(access, f"/{path}").status == 403
        assert get(access, f"/{'0' * 32}/{path}").status == 403
        assert get(access, home + path, Host=f"other.example:{access.port}").status == 403
    assert get(access, "/label", label).status == 403
    for origin in ("http://other.example", f"http://{HOST}:{access.port + 1}", "null"):
        assert get(access, home + "label", label, Origin=origin).status == 403
    assert get(access, home + "label", label, **{"Content-Type": "text/plain"}).status == 415
    for malformed in ("[]", '{"changes": [1]}', label.replace("0", '"0"')):
        assert get(access, home + "label", malformed).status == 400
    assert on_disk(tmp_path) == {}
    assert get(access, home + "label", label).status == 200
    assert get(access, home).headers["Content-Security-Policy"].startswith("default-src 'none'")

    ticket = f"/{access.ticket}/"
    assert get(access, ticket).headers["Location"] == home
    assert get(access, ticket).status == 403


def test_it_listens_on_the_loopback_address_and_names_a_port_in_use(cli, tmp_path):
    with listen(0) as listener:
        host, port = listener.getsockname()
        assert host == "127.0.0.1"
        assert f"Port {port} cannot be used" in cli.refuses("label", tmp_path, "--port", port)


def test_no_path_in_a_request_is_served(serve, tmp_path):
    root = write_stripes(tmp_path / "data", 2)
    private = write_stripes(tmp_path / "private", 1) / "00.png"
    access = serve(root)
    paths = ["00.png", "2", "-1", "../private/00.png", "..%2Fapp.py", "../app.py", str(private)]
    for folder in ("image", "thumbnail", "static"):
        for path in paths:
            status = get(access, f"/{access.token}/{folder}/{path}").status
            assert status == 404, (folder, path)
