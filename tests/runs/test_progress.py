"""What `train` and `resume` show, and what Ctrl-C does to a loop of runs."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from toys import Counter

import tether

LOOP = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import tether, toys

def loop(name, steps, **options):
    def callback(line):
        if line["update"] == 2:
            print("under way", flush=True)
            print("[/data]" * (name == "shown"), end="", file=sys.stderr, flush=True)

    limits, rule = [tether.Limit("<b>\\x1b[2J", 25, "reward")], tether.A2C(rollout=16, optimiser="adam")
    for seed, budget in enumerate(steps):
        run = tether.train(
            toys.Counter, rule, steps=budget, seed=seed, envs=4, workers=0, eval_episodes=2, limits=limits,
            out=f"{{name}}{{seed}}", callback=callback, **options
        )
        print("returned", run.stopped, flush=True)
"""


def brief(**options):
    rule = tether.A2C(rollout=16, optimiser="adam")
    return tether.train(Counter, rule, steps=256, envs=4, workers=0, eval_episodes=2, **options)


def interrupt(line):
    os.kill(os.getpid(), signal.SIGINT)


def test_a_pipe_gets_progress_only_if_that_is_asked_for(capsys):
    brief()
    assert capsys.readouterr() == ("", "")
    brief(progress=True)
    output, shown = capsys.readouterr()
    assert not output and "256/256" in shown and "\x1b" not in shown


def test_ctrl_c_is_said_and_may_be_raised_once_the_run_is_saved(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        brief(callback=interrupt, out=tmp_path, raise_on_interrupt=True, progress=False)
    assert "interrupted after 64 steps" in capsys.readouterr().err
    assert not {"progress", "raise_on_interrupt"} & set((tmp_path / "config.toml").read_text().split())
    assert tether.resume(tmp_path, env=Counter, callback=interrupt).steps == 128
    assert "raise_on_interrupt=True" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        tether.resume(tmp_path, env=Counter, callback=interrupt, raise_on_interrupt=True)


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "bar"), [("utf-8", "━"), ("ascii", "--")])
def test_a_terminal_gets_a_bar_and_a_file_keeps_what_is_printed(encoding, bar, tmp_path):
    screen, terminal = pty.openpty()
    script = LOOP + "loop('quiet', [256], progress=False); print('|', file=sys.stderr); loop('shown', [256])"
    env, shown = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": encoding}, b""
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=terminal
    ) as child:
        os.close(terminal)
        with contextlib.suppress(OSError):
            while more := os.read(screen, 65536):
                shown += more
        assert child.stdout.read() == b"under way\nreturned finished\n" * 2
    os.close(screen)
    text = shown.decode(encoding)
    assert text.startswith("|") and bar in text and "256/256" in text and r"<b>\x1b[2J 10 of 25" in text
    assert "\x1b[2J" not in text and "[/data]" in text


@pytest.mark.slow
def test_a_notebook_shows_one_output_per_run_and_an_interrupt_can_end_a_loop(tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    kernel, client = manager.start_new_kernel(cwd=tmp_path)

    def cell(code, interrupts=0):
        messages, left = [], [None] * interrupts

        def receive(message):
            messages.append((message["msg_type"], message["content"]))
            if left and "under way" in message["content"].get("text", ""):
                left.pop()
                kernel.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=receive, timeout=600)["content"]
        text = "".join(content["text"] for kind, content in messages if kind == "stream")
        return reply.get("ename"), text, [(kind, content["data"]) for kind, content in messages if "display" in kind]

    try:
        assert cell(LOOP + "loop('quiet', [256], progress=False)") == (None, "under way\nreturned finished\n", [])

        error, text, pictures = cell("loop('on', [10**9, 256, 256])", interrupts=1)
        assert not error and "The run was interrupted" in text and text.count("returned finished") == 2
        assert [kind for kind, _ in pictures].count("display_data") == 3
        last = pictures[-1][1]
        assert "256/256" in last["text/plain"] and r"&lt;b&gt;\x1b[2J" in last["text/html"]

        error, text, _ = cell("loop('off', [10**9] * 3, raise_on_interrupt=True)", interrupts=1)
        assert error == "KeyboardInterrupt" and "saved in off0" in text and "returned" not in text
        assert tether.load(tmp_path / "off0") and not (tmp_path / "off1").exists()
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
