"""What the embedded engine does about the sampling fields that a request leaves out."""

import json

from support.server import reply_to, serving


def write_generation_config(folder, **settings):
    (folder / "model").mkdir()
    (folder / "model" / "generation_config.json").write_text(json.dumps(settings))


def test_the_models_generation_config_stands_for_what_the_caller_leaves_out(tmp_path):
    write_generation_config(tmp_path, temperature=0, top_k=None, do_sample=True)
    with serving(tmp_path) as server:
        left_out, stated = (server.complete(seed=1, temperature=t).json()["choices"][0]["text"] for t in (None, 1))
        assert left_out == reply_to("Hello", 4) != stated


def test_a_default_that_no_request_could_state_stops_the_start_and_is_named(tmp_path, caplog):
    write_generation_config(tmp_path, top_p=7)
    with serving(tmp_path, ready=False) as server:
        server.wait_until("failed")
        server.signal_stop()
    assert "generation_config.json, `top_p` must be a number from 0 to 1" in caplog.text
