"""Use the page of `foveate serve` in Chromium, and check what it shows and saves against `foveate detect`."""

import argparse
import base64
import http.client
import io
import json
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from PIL import Image, ImageChops, ImageStat
from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"
TOKEN = "open-sesame"
HARDWARE = ("--device", "cpu", "--threads", "1")
ORIENTATION = 274
SEND_FILE = """([kind, name, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))], name));
  const Kind = kind === "drop" ? DragEvent : ClipboardEvent;
  document.body.dispatchEvent(new Kind(kind, { dataTransfer: files, clipboardData: files, bubbles: true }));
}"""


def is_fault(line: ConsoleMessage) -> bool:
    """The browser also logs each refusal, which the page handles."""
    return line.type == "error" and "status of 4" not in line.text


@dataclass
class Bench:
    program: Path
    samples: Path
    folder: Path
    browser: Browser
    shots: Path | None

    def foveate(self, *arguments: object) -> str:
        command = [str(part) for part in (self.program, *arguments, *HARDWARE)]
        return subprocess.check_output(command, text=True, cwd=self.folder)

    def detect(self, picture: Path, *flags: object) -> list[dict[str, Any]]:
        return list(json.loads(self.foveate("detect", picture, "--json", *flags))["detections"])

    @contextmanager
    def server(self, *flags: str, port: str = "0") -> Iterator[str]:
        command = [str(self.program), "serve", "--port", port, *HARDWARE, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=self.folder) as process:
            try:
                yield next(iter(process.stdout or [])).split()[-1]
            finally:
                process.terminate()

    @contextmanager
    def page(self, address: str, width: int = 1280) -> Iterator[Page]:
        """A page that may ask nothing of another address, break no policy and raise no error."""
        page, faults = self.browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: faults.append(line.text) if is_fault(line) else None)
        page.on("request", lambda sent: None if sent.url.startswith((address, "data:")) else faults.append(sent.url))
        page.goto(address)
        yield page
        page.close()
        assert not faults, faults

    def shoot(self, page: Page, name: str) -> None:
        if self.shots:
            page.screenshot(path=self.shots / f"{name}.png", full_page=True)


@contextmanager
def proxy(target: str) -> Iterator[str]:
    """Another site, which serves `target` under /vision/ and rewrites the Host, as nginx does by default."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if not self.path.startswith("/vision/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            # Browsers send no Sec-Fetch headers to a plain HTTP address on another machine.
            headers = {key: value for key, value in self.headers.items() if not re.match("(?i)host|sec-", key)}
            upstream = http.client.HTTPConnection(target.removeprefix("http://"))
            upstream.request(self.command, self.path.removeprefix("/vision"), body, headers)
            answer = upstream.getresponse()
            self.send_response_only(answer.status)
            for key, value in answer.getheaders():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(answer.read())

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def send(page: Page, picture: Path, how: str = "pick") -> None:
    if how == "pick":
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add images").press("Enter")
        chooser.value.set_files(picture)
    else:
        page.evaluate(SEND_FILE, [how, picture.name, base64.b64encode(picture.read_bytes()).decode()])
    expect(page.locator("#name")).to_have_text(picture.name)
    expect(page.get_by_text("Looking…")).to_be_hidden()


def download(page: Page, kind: str) -> bytes:
    with page.expect_download() as started:
        page.get_by_role("button", name=f"Download {kind}").click()
    return bytes(Path(started.value.path()).read_bytes())


def difference(page: Page, picture: Image.Image) -> float:
    """The mean difference in levels between the downloaded image and this one, which has its size."""
    saved = Image.open(io.BytesIO(download(page, "image")))
    assert saved.size == picture.size, saved.size
    return float(max(ImageStat.Stat(ImageChops.difference(saved, picture.convert("RGB"))).mean))


def expect_objects(page: Page, detections: list[dict[str, Any]]) -> None:
    expect(page.locator("#count")).to_have_text(str(len(detections)))
    assert page.locator("#objects bdi").all_text_contents() == [found["class"] for found in detections][:300]
    assert json.loads(download(page, "JSON"))["detections"] == detections


def check_controls(bench: Bench, page: Page) -> None:
    picture = bench.samples / "photographer.jpg"
    expect(page.locator("#classes label")).to_have_count(len(page.request.get(f"{page.url}model").json()["classes"]))
    bench.shoot(page, "empty")
    send(page, picture)
    expect_objects(page, bench.detect(picture))
    bench.shoot(page, "boxes")

    page.get_by_label("Threshold").press("Home")
    faint = bench.detect(picture, "--conf", 0.05)
    expect_objects(page, faint)
    page.locator("#classes").get_by_title(faint[0]["class"], exact=True).get_by_role("checkbox").press("Space")
    expect_objects(page, [found for found in faint if found["class"] != faint[0]["class"]])
    page.get_by_role("button", name="All", exact=True).click()
    page.locator("#objects button").first.press("Enter")
    expect(page.locator("#objects button:focus")).to_have_attribute("aria-pressed", "true")
    bench.shoot(page, "chosen")
    marked = difference(page, Image.open(picture))
    page.get_by_role("button", name="None", exact=True).click()
    assert difference(page, Image.open(picture)) < min(marked, 3)


def check_formats(bench: Bench, page: Page) -> None:
    """With no class shown, a download is the bare image, which must be upright."""
    upright, exif = Image.open(bench.samples / "cat.jpg").convert("RGB"), Image.Exif()
    exif[ORIENTATION] = 6
    for name, how in [("turned.jpg", "drop"), (f"{MARKUP}.tiff", "paste")]:
        upright.rotate(90, expand=True).save(bench.folder / name, exif=exif, quality=95 if how == "drop" else None)
        send(page, bench.folder / name, how)
        assert difference(page, upright) < 3
    page.get_by_role("button", name="All", exact=True).click()
    expect_objects(page, bench.detect(bench.folder / name, "--conf", 0.05))

    (bench.folder / "notes.jpg").write_text("no image")
    send(page, bench.folder / "notes.jpg")
    expect(page.locator("#notice")).to_contain_text("not a JPEG")
    expect(page.get_by_role("button", name="Download JSON")).to_be_disabled()
    bench.shoot(page, "refused")
    page.locator("#strip button").last.press("ArrowLeft")
    expect(page.locator("#name")).to_have_text(name)


def check_other_site(bench: Bench, address: str) -> None:
    with proxy(address) as other:
        page = bench.browser.new_page()
        page.goto(other)
        page.evaluate(
            "to => fetch(to, {method: 'POST', mode: 'no-cors', body: 'x'}).catch(() => {})", f"{address}/detect"
        )
        assert 'route="/detect",status="403"} 1' in page.request.get(f"{address}/metrics").text()
        page.close()


def small_aod(bench: Bench) -> str:
    """An untrained model with attention and glimpses, whose first class has markup for a name."""
    sizes = ("--set", "regions.hidden=16", "--set", "regions.proposals=6", "--size", 128, "--classes", 2)
    bench.foveate("export", "--arch", "aod", "--attention", "aca-asa", *sizes, "--out", "aod.safetensors")
    first = json.loads(bench.foveate("info", "aod.safetensors", "--json"))["classes"][0]
    stored = (bench.folder / "aod.safetensors").read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    header = stored[8:end].replace(f'[\\"{first}\\"'.encode(), f'[\\"{MARKUP}\\"'.encode())
    header += b" " * (-len(header) % 8)
    (bench.folder / "aod.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + stored[end:])
    return "aod.safetensors"


def check_token_and_views(bench: Bench, page: Page) -> None:
    for guess, complaint in [("guess", ""), (TOKEN, "That token is wrong.")]:
        expect(page.get_by_role("dialog")).to_be_visible()
        expect(page.locator("#gate-error")).to_have_text(complaint)
        bench.shoot(page, "token")
        page.keyboard.type(guess + "\n")
    picture = bench.samples / "cat.jpg"
    send(page, picture)
    expect(page.locator("#classes")).to_contain_text(MARKUP)
    expect(page.locator("#objects button").first).to_be_visible()
    assert page.locator("main img").count() == 1, "only the logo"

    drawings = {download(page, "image")}
    for view, key in [("Attention", "Gains run from"), ("Glimpses", "starts from the white box")]:
        page.get_by_role("radio", name=view).check()
        expect(page.locator("#key")).to_contain_text(key)
        drawings.add(download(page, "image"))
        bench.shoot(page, f"phone-{view.lower()}")
    assert len(drawings) == 3
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def check_restart(bench: Bench, model: str) -> None:
    """The server restarts on the same port with a model of other classes, while the page stays open."""
    first, second = bench.samples / "photographer.jpg", bench.samples / "cat.jpg"
    with ExitStack() as old_server:
        address = old_server.enter_context(bench.server())
        with bench.page(address) as page:
            send(page, first)
            old_server.close()
            with bench.server("--model", model, "--conf", "0.01", port=address.rpartition(":")[2]):
                send(page, second)
                expect(page.locator("#classes label")).to_have_count(2)
                expect_objects(page, bench.detect(second, "--model", model, "--conf", 0.01))
                page.locator("#strip button").first.click()
                expect_objects(page, bench.detect(first, "--model", model, "--conf", 0.01))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("foveate", type=Path)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--chromium", default=shutil.which("chromium") or shutil.which("google-chrome"))
    parser.add_argument("--shots", type=Path, help="a directory for screenshots")
    args = parser.parse_args()
    expect.set_options(timeout=60_000)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=args.chromium)
        bench = Bench(args.foveate.resolve(), args.samples.resolve(), Path(folder), browser, args.shots)
        with bench.server() as address:
            with bench.page(address) as page:
                check_controls(bench, page)
                check_formats(bench, page)
            check_other_site(bench, address)
        model = small_aod(bench)
        check_restart(bench, model)
        with (
            bench.server("--model", model, "--token", TOKEN, "--conf", "0.01") as address,
            proxy(address) as front,
            bench.page(f"{front}/vision/", width=360) as page,
        ):
            check_token_and_views(bench, page)
    print("The page works.")


if __name__ == "__main__":
    main()
