"""Every command against the usual accidents."""

import errno
import inspect
import io
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import forked_python, python, python_with_own_hub, write_folders

import timm_hybrids
from timm_hybrids.cli.main import main
from timm_hybrids.cli.parser import make_parser

COMMANDS = {
    "fit": "fit {data} --model {model} --out {out} --epochs 1",
    "predict": "predict {model} {data}",
    "embed": "embed {model} {data} --out {out}",
    "prepare": "prepare {data} --model {model} --out {out}",
    "convert": "convert {data} --out {out} --model {model}",
    "check": "check {model} {data} --plot {out}",
    "probe": "probe {data} --model {model} --out {out}",
    "export": "export {model} --out {out} --data {data}",
    "sheet": "sheet {model} --input 1 24 24 --plot {out}",
    "compare": "compare {data} --models {model} {model} --out {out} --epochs 1 --seeds 0",
    "inspect": "inspect {model} {data} --out {out}",
    "glyphs": "glyphs --out {out}",
}


def having(word):
    return [name for name, line in COMMANDS.items() if word in line]


@pytest.fixture
def line(digits_npz, tmp_path):
    def fill(name, **changes):
        data = digits_npz
        if name == "convert":
            torch.save(
                timm.create_model("edgevit_nano_24").state_dict(), data := tmp_path / "weights.pth"
            )
        values = {
            "data": data,
            "model": "edgevit_nano_24",
            "out": tmp_path / "place/out.onnx",
        } | changes
        return [word.format(**values) for word in COMMANDS[name].split()]

    return fill


@pytest.mark.parametrize("name", having("{model}"))
def test_a_misspelt_model(name, line, cli):
    assert "Did you mean edgevit_nano_24" in cli.refuses(*line(name, model="edgevit_nano24"))


@pytest.mark.parametrize("name", having("{data}"))
def test_missing_empty_and_wrong_files(name, line, cli, tmp_path):
    (tmp_path / "folder").mkdir()
    for file, content in [
        ("empty.npz", b""),
        ("wrong.npy", b"words"),
        ("wrong.png", b"words"),
        ("notes.txt", b"words"),
    ]:
        (tmp_path / file).write_bytes(content)
    for file in ("missing", "folder", "empty.npz", "wrong.npy", "wrong.png", "notes.txt"):
        message = cli.refuses(*line(name, data=tmp_path / file))
        assert file in message
    assert not (tmp_path / "place").exists()


@pytest.mark.parametrize("name", having("{out}"))
def test_read_only_existing_and_full_outputs(name, line, cli, tmp_path, monkeypatch):
    def fail(number):
        def raise_it(*args, **kwargs):
            raise OSError(number, os.strerror(number))

        return raise_it

    command, out = line(name), tmp_path / "place/out.onnx"
    with monkeypatch.context() as patch:  # Permission bits do not bind root, which CI may be.
        patch.setattr(os, "mkdir", fail(errno.EROFS))
        assert "Read-only" in cli.refuses(*command)
    mine = out if name in ("check", "embed", "export", "sheet") else out / "README.md"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "--force" in cli.refuses(*command)
    monkeypatch.setattr(Path, "rename", fail(errno.ENOSPC))
    monkeypatch.setattr(Path, "replace", fail(errno.ENOSPC))
    assert "No space left" in cli.refuses(*command, "--force")
    assert mine.read_text() == "mine" and list(out.parent.iterdir()) == [out]


def test_a_kill_while_writing_leaves_the_old_folder(tmp_path):
    folder = timm_hybrids.save(timm.create_model("ceit_nano_24", pretrained=True), tmp_path / "out")
    code = """if True:
        import os, signal, timm, timm_hybrids.hub.folder as folder
        folder.write_json = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        folder.save(timm.create_model("plain_cnn_24"), "out", force=True)
    """
    assert forked_python(code, cwd=tmp_path).returncode == -signal.SIGKILL
    assert (
        timm_hybrids.contract(timm.create_model(f"local-dir:{folder}", pretrained=True)).status
        == "trained"
    )


@pytest.mark.parametrize(
    "ctrl_c", [signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background"]
)
def test_sigterm_ends_a_command_as_ctrl_c_does(ctrl_c, line, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("numpy.savez", lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM))
    before, previous = signal.getsignal(signal.SIGTERM), signal.signal(signal.SIGINT, ctrl_c)
    try:
        outcome = cli(*line("embed"))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (
        outcome.status == 130
        and outcome.err.startswith("interrupted")
        and not list(tmp_path.glob("place/*"))
    )
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize(
    ("own", "policy"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")]
)
def test_threads_wait_passively_unless_the_user_says_otherwise(own, policy):
    code = """if True:
        import os, sys
        from timm_hybrids.cli.main import main
        main(["no-such-command"])
        print(os.environ["OMP_WAIT_POLICY"], *{"torch", "numpy"} & set(sys.modules))
    """
    others = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    assert python(code, env=others | own).stdout.split() == [policy]


def test_no_network(tmp_path):
    code = """if True:
        from timm_hybrids.cli.main import main
        for model in ("hybrid_vit_r18_224", "resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"):
            assert main(["predict", model, "digits"]) == 2
        assert main(["list"]) == main(["sheet", "hybrid_vit_r18_224"]) == 0
    """
    done = python_with_own_hub(code, tmp_path, HF_HUB_OFFLINE="1")
    assert (
        done.returncode == 0 and [line[:6] for line in done.stderr.splitlines()] == ["error:"] * 3
    ), done.stderr
    assert done.stderr.count("network") + done.stderr.count("connection") >= 3


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("prdict a b", "Did you mean predict"),
        ("predict ceit_nano_24 fashion_mnist", "Did you mean fashion-mnist"),
        ("predict ceit_nano_24.fashionmnist digits", "Did you mean ceit_nano_24.fashion_mnist"),
        ("predict ceit_nano_24 digits --background blak", "must be a colour"),
        ("predict ceit_nano_24 digits --split test", "no split test"),
        ("fit digits --model ceit_nano_24 --out x --epochs 0", "at least 1"),
        ("fit digits --model ceit_nano_24 --out . --force", "working directory"),
        ("fit digits --model ceit_nano_24 --out x --model-kwargs lef=False", "lef"),
        ("fit digits --model ceit_nano_24 --out x --group writer", "no column"),
        ("fit digits --model plain_cnn_24 --out x --img-size 4", "too small"),
        ("sheet edgevit_xs --input 3 8 8", "too small"),
        ("sheet --input 1 24 24 --patch 8 8 32 --latency", "--latency"),
        ("sheet --input 1 24 24 --plot x.png --format csv", "--format"),
        ("sheet plain_cnn_24 --format csv --json", "--format"),
        ("sheet plain_cnn_24 --patch 8 8 32", "--input"),
        ("inspect ceit_nano_24 digits --out x --group writer", "--group"),
    ],
)
def test_mistakes_get_one_line(words, named, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert named in cli.refuses(*words.split())


@pytest.mark.parametrize(
    "command", ["predict ceit_nano_24 data", "prepare data --model ceit_nano_24 --out job\x1b[2J"]
)
def test_a_name_cannot_steer_the_terminal(command, digits, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folders(tmp_path / "data", digits[0][:20], ["a\x1b[2J\u202eb", "plain"] * 10)
    outcome = cli(*command.split())
    assert outcome.status == 0 and "\\x1b[2J" in outcome.out + outcome.err
    assert not {"\x1b", "\u202e"} & set(outcome.out + outcome.err)
    with pytest.raises(timm_hybrids.HybridsError, match=r"no\\x1b"):
        timm_hybrids.contract("no\x1b[2J")


def test_redirected_output_is_utf_8_whatever_the_code_page(digits_npz, tmp_path, monkeypatch):
    folder = timm_hybrids.save(
        "ceit_nano_24", tmp_path / "out", labels=[f"猫{number}" for number in range(10)]
    )
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(
        sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True)
    )
    assert main(["predict", str(folder), str(digits_npz), "--format", "csv"]) == 0
    assert written.getvalue().decode().count("猫") == 600


def test_a_folder_with_a_models_name_is_not_confused_with_it(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timm_hybrids.save(timm.create_model("plain_cnn_24"), "ceit_nano_24")
    assert "./ceit_nano_24" in cli.refuses("predict", "ceit_nano_24", "digits")
    assert timm_hybrids.contract("./ceit_nano_24").architecture == "plain_cnn_24"


@pytest.mark.parametrize(
    ("words", "read_by_the_command"),
    [
        ("fit D --out O", "data model_kwargs push public"),
        ("probe D --model M --out O", "data push public"),
        ("predict M D", "model data format"),
        ("check M D", "model data fail_on_shift"),
        ("export M --out O", "model out"),
        ("suggest D", "data"),
    ],
)
def test_every_flag_is_a_keyword_of_the_function(words, read_by_the_command):
    flags = set(vars(make_parser().parse_args(words.split()))) - {
        "json",
        "run",
        *read_by_the_command.split(),
    }
    keywords = inspect.getfullargspec(getattr(timm_hybrids, words.split()[0])).kwonlyargs
    assert {"label_column" if flag == "label" else flag for flag in flags} <= set(keywords)


@pytest.mark.parametrize(
    "words", ["prepare D --model M --out O", "compare --out O", "fit D --out O"]
)
def test_the_help_gives_the_device_that_is_used(words, capsys):
    assert make_parser().parse_args(words.split()).device == "auto"
    with pytest.raises(SystemExit):
        make_parser().parse_args([*words.split(), "--help"])
    assert "there is (default: auto)" in " ".join(capsys.readouterr().out.split())


def test_embed_writes_the_groups_that_it_is_given(digits, tmp_path, cli):
    writers = ["ann", "bob", "ann", "eve"]
    np.savez(tmp_path / "data.npz", images=digits[0][:4], labels=digits[1][:4], writer=writers)
    out = tmp_path / "vectors.npz"
    cli.json("embed", "ceit_nano_24", tmp_path / "data.npz", "--group", "writer", "--out", out)
    assert np.load(out)["groups"].tolist() == writers
