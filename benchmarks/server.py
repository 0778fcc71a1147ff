"""The MONAI Label server, over HTTP on loopback. It needs the Label extra."""

import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

from timing import BREAST, LUNG, Bench, Rows, seconds

from monai_apps.config.bundles import get_pretrained_model_path

sys.path.append(str(Path(__file__).parents[1]))  # for the tests' servers

MODELS = get_pretrained_model_path(LUNG), get_pretrained_model_path(BREAST)


def server(bench: Bench) -> Rows:
    """A folder of one CT series and BrEaST."""
    from tests.helpers.servers import run_label_server

    studies = bench.series.parent
    for image in bench.images:
        shutil.copy(image, studies)
    other = Path(shutil.copy(bench.data / "ct/other_scanners/images/NLST-101287.nii.gz", studies))
    start = time.perf_counter()
    with run_label_server(bench.out, studies, *MODELS, "-o", bench.out / "label") as client:
        yield (
            f"`monai-apps label`, until it lists {len(bench.images) + 2} studies",
            f"{time.perf_counter() - start:.1f} s",
        )
        rows = client.get("/review/api/worklist").json()["studies"]
        series = next(row["id"] for row in rows if "PatientID" in row)

        def infer(model: str, image: str) -> None:
            client.post(f"/infer/{model}", params={"image": image}).raise_for_status()

        def slices(count: int) -> Iterator[Callable[[], object]]:
            for index in range(count):
                yield lambda: client.get(
                    "/review/api/slice", params={"image": series, "index": index % 133}
                ).raise_for_status()

        for model, image in ((LUNG, series), (BREAST, bench.images[0].stem)):
            yield f"Its answer with `{model}`", f"{seconds(lambda: infer(model, image)):.2f} s"
        yield "A 512 x 512 slice for the review page", _spread([seconds(get, 1) for get in slices(133)])
        with ThreadPoolExecutor() as pool:
            analysis = pool.submit(infer, LUNG, other.name.removesuffix(".nii.gz"))
            times = [seconds(get, 1) for get in takewhile(lambda _: not analysis.done(), slices(10_000))]
            analysis.result()
        yield "The same while another scan is read and analysed", _spread(times)


def large_pacs(bench: Bench) -> Rows:
    """A mock of 2,000 small series, in this process."""
    from tests.helpers.pacs import run_mock_pacs
    from tests.helpers.servers import run_label_server

    with (
        run_mock_pacs(2000) as pacs,
        run_label_server(bench.out, pacs.url, *MODELS, **pacs.SETTINGS) as client,
    ):
        strategies = (f"/activelearning/{name}" for name in ("random", "most_doubtful", "least_familiar"))
        for method, path in [
            ("GET", "/info/"),
            ("GET", "/review/api/worklist"),
            *(("POST", one) for one in strategies),
        ]:
            times = [seconds(lambda: client.request(method, path).raise_for_status(), 1) for _ in range(10)]
            yield f"`{path}` with 2,000 series in a PACS", _spread(times)


def _spread(times: list[float]) -> str:
    median, longest = 1000 * statistics.median(times), 1000 * max(times)
    return f"median {median:.0f} ms, longest {longest:.0f} ms, of {len(times)}"
