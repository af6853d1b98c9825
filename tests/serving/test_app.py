import base64
import io
import math
import tempfile

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import scope_flwr
from scope_flwr.serving.limits import Limits
from tests.data.helpers import write_dicom
from tests.helpers import picture
from tests.serving.helpers import TOKEN, as_form, images, png

FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="images"; filename="a.png"\r\n\r\n'


def predictions(response):
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def figures(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def test_alone_or_together_the_answers_are_those_of_predict(client, untouched_site):
    files = images(6)
    expected = scope_flwr.load(untouched_site).predict(files)
    together = predictions(client.post("/predict", files=as_form(files)))
    alone = [predictions(client.post("/predict", content=data))[0] for data in files]
    assert [one["path"] for one in together] == [f"{n}.png" for n in range(6)]
    assert alone[0]["path"] is None and together[0].keys() == vars(expected[0]).keys()
    for served in (together, alone):
        assert [one["label"] for one in served] == [one.label for one in expected]
        for one, other in zip(served, expected, strict=True):
            assert one["probabilities"] == pytest.approx(other.probabilities, abs=1e-4)


def test_dicom_is_answered_like_its_pixels(client, tmp_path):
    pixels = picture("grey", 1, np.random.default_rng(0))
    dicom = write_dicom(tmp_path / "a.dcm", pixels).read_bytes()
    first, second = predictions(client.post("/predict", files=as_form([dicom, png(pixels)])))
    assert first["probabilities"] == pytest.approx(second["probabilities"], abs=1e-5)


def test_findings_and_masks_are_those_of_predict(connect, findings_site, mask_site):
    files = images(2)
    served = predictions(connect(findings_site).post("/predict", files=as_form(files)))
    expected = scope_flwr.load(findings_site).predict(files)
    assert [one["labels"] for one in served] == [one.labels for one in expected]

    client, wide = (
        connect(mask_site),
        png(np.tile(picture("grey", 0, np.random.default_rng(0)), (1, 2, 1))),
    )
    (served,) = predictions(client.post("/predict", content=wide))
    mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(served["mask"]))))
    assert np.array_equal(mask, scope_flwr.load(mask_site).predict(wide)[0].mask)
    areas = client.post("/page/explain", content=wide).json()["areas"]
    assert list(areas.values()) == pytest.approx([1 - mask.mean(), mask.mean()])
    assert client.post("/predict", files=as_form(images(63))).status_code == 200
    assert client.get("/drift").json()["images"] == 64


def test_a_run_is_served_without_labelling_or_a_verdict_on_drift(connect, finished):
    client = connect(finished.path)
    assert len(predictions(client.post("/predict", files=as_form(images(3))))) == 3
    assert client.post("/page/explain", content=images(1)[0]).json()["picture"]
    assert client.post("/page/update", json={}).status_code == 404
    drift = client.get("/drift").json()
    assert (drift["images"], drift["images_changed"]) == (3, None) and "adapt" in drift["summary"]
    assert math.isnan(figures(client)[("scope_drift_images_changed",)])


def test_drift_is_the_models_verdict_on_the_last_100_images(connect, untouched_site, caplog):
    client, model = connect(limits=Limits(images=100)), scope_flwr.load(untouched_site)

    def after(files):
        predictions(client.post("/predict", files=as_form(files)))
        drift = client.get("/drift").json()
        expected = model.change(*model.answers([model.decode(data) for data in files])[1:])
        assert (drift["images"], drift["mix_changed"]) == (100, expected.mix_changed)
        assert drift["score"] == pytest.approx(expected.score, rel=1e-3)
        return drift["images_changed"]

    assert after(images(100)) is False and not caplog.records
    assert after(images(100, "red")) and after(images(100, "blue")) and len(caplog.records) == 1
    assert client.post("/predict", content=images(1, "red")[0]).json()["images_changed"]
    assert client.post("/predict", content=b"junk").status_code == 422
    shown = figures(client)
    assert shown["scope_drift_images_changed",] == 1 <= shown["scope_drift_score",]
    assert (shown["scope_requests_total", "200"], shown["scope_requests_total", "422"]) == (4, 1)
    assert sum(n for key, n in shown.items() if key[0] == "scope_answers_total") == 301


def test_bad_uploads_get_a_clear_refusal_and_leave_room(connect, tmp_path):
    client = connect(limits=Limits(megabytes=0.01, images=2, megapixels=0.001, requests=1))
    good, large = images(1)[0], np.zeros((40, 40), np.uint8)
    dicom = write_dicom(tmp_path / "a.dcm", large).read_bytes()
    for request, status, words in [
        ({}, 400, "holds no image"),
        ({"content": PART + good, "headers": FORM}, 400, "ends before"),
        ({"content": b"--b\r\n:\r\n", "headers": FORM}, 400, "malformed"),
        ({"content": good, "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": bytes(10_001)}, 413, "limit of 0.01 MB"),
        ({"content": iter([bytes(6000)] * 2)}, 413, "limit of 0.01 MB"),  # It states no length.
        ({"files": as_form([good] * 3)}, 413, "more images than the limit of 2"),
        ({"content": png(large)}, 413, "The image has more pixels"),
        ({"files": as_form([dicom])}, 413, "0.png has more pixels"),
        ({"json": {"image": "a.png"}}, 415, "not JSON"),
        ({"files": as_form([good, good[:60]])}, 422, "1.png cannot be read"),
        ({"content": b"junk"}, 422, "The image cannot be read"),
    ]:
        response = client.post("/predict", **request)
        assert response.status_code == status and words in response.json()["detail"], response.text
    assert predictions(client.post("/predict", files=as_form([good] * 2)))


def test_an_upload_reaches_no_file(client, untouched_site, monkeypatch):
    Image.new("RGB", (900, 900)).save(file := io.BytesIO(), "BMP")  # Starlette would spool 2.4 MB.
    before = sorted(untouched_site.rglob("*"))
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    for path in ("/predict", "/page/explain"):
        assert client.post(path, files=as_form([file.getvalue()])).status_code == 200
    assert sorted(untouched_site.rglob("*")) == before


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.test"},
        {"Host": "localhost.rebound.test:8000"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_other_web_pages_are_refused(client, headers):
    for method, path in [("POST", "/predict"), ("GET", "/page/state"), ("OPTIONS", "/predict")]:
        response = client.request(method, path, headers=headers)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers


def test_a_link_may_open_the_page_but_a_frame_may_not(client):
    link = client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert link.status_code == 200 and link.headers["cache-control"] == "no-store"
    assert "frame-ancestors 'none'" in link.headers["content-security-policy"]
    frame = client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"})
    assert frame.status_code == 403
    assert client.get("/health", headers={"Host": "[::1]:8000"}).status_code == 200


def test_a_token_guards_all_but_the_health_check_and_the_pages_files(connect, client):
    guarded, right = connect(token=TOKEN), {"Authorization": f"Bearer {TOKEN}"}
    for path in ("/", "/health", "/static/main.js"):
        assert guarded.get(path).status_code == 200
    for path in ("/page/state", "/page/entries/0/picture", "/metrics", "/drift", "/openapi.json"):
        assert guarded.get(path).status_code == 401
        assert guarded.get(path, headers={"Authorization": f"Bearer {TOKEN}x"}).status_code == 401
        assert guarded.get(path, headers=right).status_code == 200
    # The test client reports the address in a URL as the one on which the app listens.
    assert guarded.get("https://lab.test/drift", headers=right).status_code == 200
    assert "TLS" in guarded.get("http://lab.test/drift", headers=right).text
    assert "TLS" in client.get("https://lab.test/drift", headers={"Host": "localhost"}).text


def test_openapi_describes_the_answers_and_no_page_loads_from_elsewhere(client):
    described = client.get("/openapi.json").json()
    assert described["paths"].keys() == {"/predict", "/drift", "/metrics", "/health"}
    assert "unsure" in described["components"]["schemas"]["Prediction"]["properties"]
    assert client.get("/docs").status_code == 404


def test_an_update_and_going_back_change_what_predict_answers(connect, site):
    client = connect(site)
    state = client.get("/page/state").json()

    def put(entry, label, site_id=state["id"]):
        sent = {"label": label, "site": site_id}
        return client.put(f"/page/entries/{entry}/label", json=sent).status_code

    def answer():
        return predictions(client.post("/predict", content=images(1)[0]))[0]

    assert put(0, "down", "another site") == 409 and put(10**6, "down") == 422
    assert put(0, "x" * 100_000) == 413
    for entry in state["entries"]:
        if entry["purpose"] == "teach":
            name = entry["path"].rpartition("/")[2].split()[0]
            assert put(entry["id"], name.replace("plain", "blank")) == 200
    before = answer()
    assert client.post("/page/update", json={}).status_code == 200
    assert client.get("/drift").json()["images"] == 1  # An update forgets no recent image.
    assert "blank" in answer()["probabilities"]
    first = state["versions"][0]["number"]
    assert client.post(f"/page/versions/{first}/use").status_code == 200
    assert answer() == before
    assert client.get("/drift").json()["images"] == 3

    (site / "to_label.csv").write_text("spoilt,by\na,spreadsheet\n")
    assert put(0, "down") == 409  # The page drops a label on 422, and keeps it on this.
