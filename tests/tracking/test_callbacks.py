import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

import scope_flwr
from scope_flwr.errors import ScopeError
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.metrics import EventReader


def lines_of(events):
    return [{key: value for key, value in e.items() if key != "folder"} for e in events]


@pytest.mark.usefixtures("in_process")
def test_a_closure_hears_each_event_once_though_another_callback_raises(quick, caplog):
    heard = []

    def spoil(event):
        event.clear()
        raise ValueError("no luck")

    run = scope_flwr.run(**quick, callbacks=[spoil, heard.append], quiet=True)
    start, *between, end = heard
    assert (start["event"], start["settings"]["comm"], start["earlier"]) == ("start", 1, [])
    assert lines_of(between) == (history := RunFolder(run.folder).events())
    assert (end["event"], end["status"], end["result"]) == ("end", "finished", run.result)
    assert {event["folder"] for event in heard} == {str(run.folder)}
    (warning,) = caplog.messages
    assert "spoil failed at the event 'start'" in warning and "no luck" in warning

    heard.clear()
    scope_flwr.resume(run, comm=2, callbacks=[heard.append], quiet=True)
    start, *between, end = heard
    assert start["earlier"] == history and end["result"]["rounds"] == 2
    assert lines_of(between) == [e for e in RunFolder(run.folder).events() if e not in history]
    assert [event["round"] for event in between if event["event"] == "train"] == [2]


@pytest.mark.usefixtures("in_process")
def test_an_interrupted_run_ends_as_stopped_and_a_refused_one_never_starts(quick):
    heard = []

    def interrupt(event):
        if event["event"] == "setup":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scope_flwr.run(**quick, callbacks=[heard.append, interrupt], quiet=True)
    assert [event["event"] for event in heard][-2:] == ["setup", "end"]
    assert (heard[-1]["status"], heard[-1]["result"]) == ("stopped", None)
    heard.clear()
    with pytest.raises(ScopeError, match="already in use"):
        scope_flwr.run(**quick, callbacks=[heard.append])
    assert not heard


def test_lines_that_are_taken_back_or_half_written_are_neither_lost_nor_doubled(tmp_path):
    lines = [json.dumps({"event": "train", "round": n % 3, "time": n}) + "\n" for n in range(4)]
    reader, heard = EventReader(folder := RunFolder(tmp_path)), []
    for text in (lines[0] + lines[1][:9], lines[0] + lines[1], lines[0], lines[0] + lines[3]):
        folder.metrics.write_text(text)
        heard.append([event["time"] for event in reader.new_events()])
    assert heard == [[0], [1], [], [3]]


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [(print, "must be a list"), ([3], "no function"), (["gone.py:f"], "cannot be imported")],
)
def test_a_bad_callback_is_refused_before_the_run(quick, callbacks, message):
    with pytest.raises(ScopeError, match=message):
        scope_flwr.run(**quick, callbacks=callbacks)
    assert not quick["output_dir"].exists()


def test_tensorboard_has_the_settings_and_the_final_scores(finished):
    board = EventAccumulator(str(finished.path / "tensorboard")).Reload()
    content = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["comm"].number_value, hparams["test_domain"].string_value) == (2, "grey")
    result = finished.result()
    scores = {"test_accuracy": result["test_accuracy"], "upload_values": result["upload_values"]}
    for name, value in (scores | {"validation_accuracy": result["validation"]["accuracy"]}).items():
        (point,) = board.Tensors(f"result/{name}")
        assert make_ndarray(point.tensor_proto) == pytest.approx(value)
