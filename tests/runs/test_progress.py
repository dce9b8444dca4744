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
    def callback(metrics):
        if metrics["update"] == 2:
            print("under way", flush=True)
            if name == "shown":
                print("[/data]", end="", file=sys.stderr, flush=True)

    limits = [tether.Limit("<b>\\x1b[2J", 25, "reward")]
    algorithm = tether.A2C(rollout=16, optimiser="adam")
    for seed, budget in enumerate(steps):
        run = tether.train(
            toys.Counter, algorithm, steps=budget, seed=seed, envs=4, workers=0, eval_episodes=2, limits=limits,
            out=f"{{name}}{{seed}}", callback=callback, **options
        )
        print("returned", run.stopped, flush=True)
"""


def train_briefly(**options):
    algorithm = tether.A2C(rollout=16, optimiser="adam")
    return tether.train(Counter, algorithm, steps=256, envs=4, workers=0, eval_episodes=2, **options)


def interrupt(metrics):
    os.kill(os.getpid(), signal.SIGINT)


def test_a_pipe_gets_progress_only_if_that_is_asked_for(capsys):
    train_briefly()
    assert capsys.readouterr() == ("", "")
    train_briefly(progress=True)
    output, shown = capsys.readouterr()
    assert not output
    assert "256/256" in shown
    assert "\x1b" not in shown


def test_ctrl_c_is_reported_and_may_be_raised_once_the_run_is_saved(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        train_briefly(callback=interrupt, out=tmp_path, raise_on_interrupt=True, progress=False)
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
    env = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": encoding}
    shown = b""
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=terminal
    ) as child:
        os.close(terminal)
        with contextlib.suppress(OSError):
            for chunk in iter(lambda: os.read(screen, 65536), b""):
                shown += chunk
        assert child.stdout.read() == b"under way\nreturned finished\n" * 2
    os.close(screen)
    text = shown.decode(encoding)
    assert text.startswith("|")
    assert bar in text
    assert "256/256" in text
    assert r"<b>\x1b[2J 10 of 25" in text
    assert "\x1b[2J" not in text
    assert "[/data]" in text


@pytest.mark.slow
def test_a_notebook_shows_one_output_per_run_and_an_interrupt_can_end_a_loop(tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    kernel, client = manager.start_new_kernel(cwd=tmp_path)

    def cell(code, interrupts=0):
        """Run a cell. Return the name of its error, the text that it printed, and its display messages."""
        messages = []

        def receive(message):
            nonlocal interrupts
            messages.append((message["msg_type"], message["content"]))
            if interrupts and "under way" in message["content"].get("text", ""):
                interrupts -= 1
                kernel.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=receive, timeout=600)["content"]
        text = "".join(content["text"] for kind, content in messages if kind == "stream")
        return reply.get("ename"), text, [(kind, content["data"]) for kind, content in messages if "display" in kind]

    try:
        assert cell(LOOP + "loop('quiet', [256], progress=False)") == (None, "under way\nreturned finished\n", [])

        error, text, pictures = cell("loop('on', [10**9, 256, 256])", interrupts=1)
        assert not error
        assert "The run was interrupted" in text
        assert text.count("returned finished") == 2
        assert [kind for kind, _ in pictures].count("display_data") == 3
        last = pictures[-1][1]
        assert "256/256" in last["text/plain"]
        assert r"&lt;b&gt;\x1b[2J" in last["text/html"]

        error, text, _ = cell("loop('off', [10**9] * 3, raise_on_interrupt=True)", interrupts=1)
        assert error == "KeyboardInterrupt"
        assert "saved in off0" in text
        assert "returned" not in text
        assert tether.load(tmp_path / "off0")
        assert not (tmp_path / "off1").exists()
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
