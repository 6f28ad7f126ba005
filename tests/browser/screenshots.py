"""Takes the pictures in docs/images, on the simulated GPU: python -m tests.browser.screenshots"""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from tests.support.kernels import ROOT
from tests.support.lab import SETUP, Lab, chromium, start_jupyter

CELLS = (
    'weights = cp.zeros((8192, 16384), "float32")',
    'cp.zeros(2**26, "float32")',
    "%%gpumem --peak\n"
    'images = cp.zeros((384, 512, 512), "float32")\n'
    "crops = images[:, :224, :224]\n"
    'batches = [cp.zeros((2048, 1024), "float32") for _ in range(20)]\n'
    "brightness = float((images * 2).mean())",
    "%gpureset",
)


def save(page, name):
    page.mouse.move(0, 0)
    page.wait_for_timeout(1000)
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE).save(
        ROOT / f"docs/images/{name}.png", optimize=True
    )


def set_theme(lab, name):
    lab.command("apputils:change-theme", theme=f"JupyterLab {name}")
    expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
    expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)


def photograph(lab):
    # A report names another notebook only if its file is there.
    (lab.server.folder / "work/evaluate.ipynb").touch()
    lab.server.run(lab.server.open("evaluate.ipynb"), f"{SETUP}\nx = mib(500)")
    lab.visit()
    lab.command("application:close")
    lab.command("application:toggle-left-area")
    lab.show_panel()
    lab.set_panel_width(320)
    lab.open("train.ipynb", *CELLS)
    lab.track()
    lab.value("exec('from gpumagic._simulator import arrays as cp', globals())")
    for index in range(len(CELLS) - 1):
        lab.page.wait_for_timeout(9000)
        lab.run(index)
    lab.page.wait_for_timeout(9000)
    set_theme(lab, "Dark")
    lab.click("Reclaim…")
    expect(lab.reclaim_box).to_contain_text("Would free")
    save(lab.page, "panel-dark")
    lab.click("Cancel")
    set_theme(lab, "Light")
    lab.run(len(CELLS) - 1)
    lab.page.wait_for_timeout(6000)
    save(lab.page, "panel-light")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gm") as folder, chromium() as browser:
        server = start_jupyter(Path(folder), {"GPUMAGIC_SIMULATE": f"{folder}/gpu"})
        try:
            photograph(Lab(browser.new_page(viewport={"width": 1120, "height": 930}), server))
        finally:
            server.close()
