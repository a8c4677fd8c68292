import math
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from trtflow.artifacts import Benchmark, Layer, Point, Score, Timing, Validation
from trtflow.records.result import EngineFile, Failure, Result
from trtflow.report import charts
from trtflow.report.page import render
from trtflow.report.ranking import rank

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


def timing(ms):
    return Timing(ms, ms, ms, ms, ms, ms, ms, ms * 0.995, ms * 1.005, 0.01, 100)


def point(ms, batch=1, corner="opt", length=128, **rest):
    shapes = {"ids": (batch, length)}
    figures = {"gpu_ms": timing(ms), "device_memory_bytes": int(ms * 3e7)} | rest
    return Point(0, corner, shapes, batch, timing(ms + 0.1), batch * 1e3 / ms, **figures)


def timed(error, *points, precision="fp16", device="GPU A", data="real", **config):
    return Result(
        Path("run"),
        "verified",
        engine=EngineFile(Path("model.engine"), "0", 45_000_000, "TensorRT", precision),
        validation=None if error is None else Validation("tensorrt", data, True, error, 0.01, "0"),
        benchmark=Benchmark(device, points) if points else None,
        overrides=("model=my model.onnx", f"precision={precision}"),
        config={"precision": precision} | config,
    )


def failed(message="the workspace is too small"):
    return Result(Path("run"), "failed", Failure("build", message))


def sweep():
    layers = (Layer("cast", (), 0.1), Layer("fused_0", ("/attn/MatMul", "/attn/Add"), 0.7))
    return {
        "exact": timed(0.0, point(100), precision="fp32"),
        "broken": failed(),
        "quick": timed(2e-3, point(2), level=1),
        "twin": timed(1e-3, point(2.01, layers=layers), level=2),
        "shaky": timed(5e-3, point(9, noisy=True), level=3),
        "careful": timed(1e-6, point(10), level=4),
    }


def many(count):
    return {
        f"level={i // 5} batch={2 ** (i % 5)}": timed(
            10 ** -(2 + i * 37 % 41 / 10), point(1 + i % 5 + i / 50, 2 ** (i % 5)), level=i // 5
        )
        for i in range(count)
    }


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield launched.new_page(permissions=["clipboard-read", "clipboard-write"])
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Every test also holds it to no other request and a silent console."""
    page, file = browser, tmp_path / "report.html"
    requests, problems = [], []
    listeners = {
        "request": lambda request: requests.append(request.url),
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_report(results, title="A sweep", notes=(), width=1280):
        file.write_text(render(rank(results), title, notes), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(file.as_uri())
        return page

    yield open_report
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert set(requests) == {file.as_uri()}
    assert not problems


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def names(page):
    return texts(page, "tbody .name span")


def test_ties_the_front_and_the_summary(show):
    page = show(sweep())
    assert texts(page, "#counts .badge") == ["5 verified", "1 failed"]
    assert "twin" in page.inner_text("#best")
    assert texts(page, "#devices dd, #samples dd") == ["GPU A", "Real"]
    assert texts(page, "tbody td:first-child")[:5] == ["=1", "=1", "3", "4", "5"]
    assert texts(page, "tr:has-text('noisy') .name span") == ["shaky"]
    assert texts(page, "#failures pre") == ["the workspace is too small"]
    assert texts(page, "#layers li code") == ["/attn/MatMul, /attn/Add", "cast"]
    assert set(texts(page, ".labels.wide .front")) == {"twin", "careful", "exact"}
    assert page.locator(".link.front").count() == 4
    page.hover("#trade-off .dot[aria-label^=exact]")
    assert "GPU time 100.0 ms" in page.inner_text("#tip")


def test_a_covered_point_is_in_the_tip_and_has_no_label(show):
    page = show({"above": timed(1e-3, point(2)), "under": timed(1e-3, point(2.001))})
    assert texts(page, "#trade-off .labels.wide text") == ["above"]
    page.hover("#trade-off .dot.front")
    assert "under" in page.inner_text("#tip")


def test_sorting_by_mouse_and_keyboard(show):
    page = show(sweep())
    page.click("thead th:has-text('Time')")
    assert names(page) == ["quick", "twin", "shaky", "careful", "exact", "broken"]
    page.click("thead th:has-text('Time')")
    assert names(page) == ["exact", "careful", "shaky", "twin", "quick", "broken"]
    page.press("thead button:text-is('Error')", "Enter")
    assert names(page) == ["exact", "careful", "twin", "quick", "shaky", "broken"]
    page.press("thead button:text-is('Name')", "Space")
    assert names(page) == sorted(sweep())
    assert texts(page, "[aria-sort=ascending] button") == ["Name"]


def test_copying_a_command(show):
    page = show(sweep())
    page.locator(".copy").first.click()
    page.wait_for_selector(".copy:text-is('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == sweep()["twin"].command


def test_users_text_stays_text(show):
    odd = "</svg></title><script>document.title='x'</script>\"'><u>{{7*7}}&amp;"
    at = replace(point(1, layers=(Layer(odd, (odd,), 1),)), shapes={odd: (1,)})
    result = replace(timed(0.0, at, precision=odd, device=odd), overrides=(odd,))
    page = show({odd: result, "<script>": failed(odd)}, odd, [odd])
    assert page.title() == odd
    assert names(page) == [odd, "<script>"]
    for selector in ("h1", "header .note", "figcaption", "#failures pre", "#layers li code"):
        assert texts(page, selector)[0] == odd
    assert texts(page, ".command code")[0] == result.command
    page.hover("#throughput .dot")
    assert page.inner_text("#tip").startswith(odd)
    assert (page.locator("script").count(), page.locator("u").count()) == (1, 0)


def test_devices_never_share_a_chart(show):
    page = show({"a": timed(0.0, point(1)), "b": timed(0.0, point(2), device="B", data="random")})
    assert texts(page, "#trade-off figcaption") == ["GPU A", "B"]
    assert texts(page, "#throughput figcaption") == ["GPU A", "B"]
    assert "Real for 1, random for 1" in page.inner_text("#samples")
    assert "benchmark.layers=true" in page.inner_text("#layers")


def test_only_runs_that_differ_in_batch_size_share_a_line(show):
    results = {
        f"{precision} len={length} batch={batch}": timed(
            1e-3, point(batch, batch, length=length), precision=precision, dims={"batch": batch}
        )
        for precision, length in (("fp16", 64), ("fp16", 128), ("fp32", 128))
        for batch in (1, 8, 32)
    }
    results["dynamic"] = timed(1e-3, point(2, 2, "min", length=16), point(3, 4))
    page = show(results)
    lines = {"fp16 len=64", "fp16 len=128", "fp32 len=128", "dynamic"}
    assert set(texts(page, "#throughput .labels.wide text")) <= lines
    assert texts(page, "#throughput .legend li")[:-1] == ["fp16", "fp32"]
    counts = [page.locator(f"#throughput {each}").count() for each in (".dot", ".link", ".dashed")]
    assert counts == [11, 7, 1]


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ({}, "Nothing ran"),
        ({"a": replace(timed(1e-3), status="unverified")}, "Nothing was timed, so"),
        ({"a": failed(), "b": failed()}, "Every variant failed"),
    ],
)
def test_without_a_benchmark(show, results, words):
    page = show(results)
    assert words in page.inner_text("body")
    assert page.locator("svg").count() == 0


def test_errors_that_no_scale_holds(show):
    errors = (math.inf, None, 0.0, math.nan, 1e-9, 1e-2)
    page = show({f"run{i}": timed(error, point(i + 1)) for i, error in enumerate(errors)})
    assert page.locator("#trade-off .dot").count() == len(errors)
    page.click("thead th:has-text('Error')")
    assert names(page) == ["run2", "run4", "run5", "run0", "run3", "run1"]


@pytest.mark.parametrize(("count", "width"), [(1, 360), (200, 360), (200, 1280)])
def test_the_page_fits_and_labels_stay_apart(show, count, width):
    page = show(many(count), width=width)
    assert len(names(page)) == count
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    shown, overlaps = page.locator("#trade-off .labels text:visible").evaluate_all(
        """labels => {
            const boxes = labels.map(label => label.getBoundingClientRect());
            const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right
                && a.top + 1 < b.bottom && b.top + 1 < a.bottom;
            return [boxes.length, boxes.some(a => boxes.some(b => meet(a, b)))];
        }"""
    )
    assert not overlaps
    assert shown


@pytest.mark.parametrize(
    "values", [[0], [None], [3], [0.3, 0.3], [0, 1e-30, 1e6], [1e-4, 1e-3], [None, 0, 7e-7]]
)
def test_an_axis_holds_its_values_in_order(values):
    axis = charts.axis("error", values, log_from=10)
    places = [axis.at(value) for value in sorted(values, key=lambda v: (v is None, v))]
    assert places == sorted(places)
    assert len(set(places)) == len(set(values))
    assert all(0 <= place <= 100 for place in places)
    assert 1 <= len(axis.ticks) <= 8


def test_the_page_imports_nothing_heavy():
    code = "import sys, trtflow.report.page; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "mlflow", "onnx", "hydra"} & set(loaded)


def test_a_precision_has_one_colour_in_every_chart_and_report(show):
    def colours(page, name):
        dots = page.locator(f".dot[aria-label^={name}]")
        return dots.evaluate_all("dots => dots.map(dot => getComputedStyle(dot).color)")

    page = show(sweep())
    half, full = colours(page, "twin") + colours(page, "shaky"), colours(page, "exact")
    assert len(half) == 4 and len(set(half)) == len(set(full)) == 1 and half[0] != full[0]
    assert colours(show({"alone": timed(0.0, point(1), precision="fp32")}), "alone") == full


def test_the_best_point_is_labelled_in_a_crowd(show):
    crowd = {
        f"near {x} {y}": timed(1e-3 * (1 + y / 12), point(1 + x / 30))
        for x in range(8)
        for y in range(-4, 5)
    }
    page = show(crowd | {"slow": timed(1e-3, point(2.5))}, width=360)
    assert texts(page, "#trade-off .labels text.best:visible") == [names(page)[0]]


def test_warnings_are_shown_once_with_the_runs_that_have_them(show):
    warned = {name: replace(run, warnings=("<b>odd</b>",)) for name, run in sweep().items()}
    page = show(sweep() | {name: warned[name] for name in ("quick", "exact")})
    assert texts(page, "#warnings pre") == ["<b>odd</b>"]
    assert texts(page, "#warnings h3") == ["quick, exact"]


def test_a_command_shows_what_differs(show):
    page = show({name: sweep()[name] for name in ("twin", "exact")})
    assert texts(page, ".command code") == ["precision=fp16", "precision=fp32"]
    assert "'model=my model.onnx'" in page.inner_text("#shared")


def test_names_stay_in_view_when_the_table_scrolls(show):
    page = show(sweep(), width=500)
    page.eval_on_selector("#variants .scroll", "box => box.scrollLeft = box.scrollWidth")
    assert page.eval_on_selector("#variants .scroll", "box => box.scrollLeft") > 200
    assert page.locator("tbody .name").first.bounding_box()["x"] >= 0


def test_a_bounded_score_is_charted_beside_the_error(show):
    def scored(ms, value):
        result = timed(0.1, point(ms))
        scores = (Score("accuracy", 0.9, value, 500, None, 0.01), Score("f1", 1, 1, 500, None))
        return replace(result, validation=replace(result.validation, scores=scores))

    page = show({"quick": scored(1, 0.85), "good": scored(2, 0.895), "lucky": scored(3, 0.91)})
    assert texts(page, "#drops figcaption") == ["accuracy, on GPU A"]
    drawn = page.locator("#drops").inner_html()
    assert "drops by 0.05, of 0.01 allowed" in drawn and "drops by -0.01" in drawn
    assert not show(sweep()).locator("#drops").count()


def test_notes_on_the_samples_are_shown(show):
    page = show({"a": replace(timed(0, point(1)), notes=("data: 5 of the 9 images are used",))})
    assert "5 of the 9" in page.locator("#warnings").inner_text()
