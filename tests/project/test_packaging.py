import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from conftest import ROOT
from helpers import forked_python, python

CREATE = "import timm; timm.create_model('edgevit_xs')"


def succeeds(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_start_up_and_help_load_no_torch():
    code = """if True:
        import sys
        assert "timm_hybrids" in sys.modules
        from timm_hybrids.cli.main import main
        try:
            main(["fit", "--help"])
        finally:
            assert not {"torch", "timm", "numpy"} & set(sys.modules)
    """
    assert "--pretrained" in succeeds(python(code))


def test_the_hook_survives_a_look_up_and_loads_no_heavy_library():
    code = f"import importlib.util, sys; importlib.util.find_spec('timm'); {CREATE}; print(*sys.modules)"
    assert not {"sklearn", "scipy", "matplotlib", "onnx"} & set(succeeds(python(code)).split())


def test_the_hook_can_be_turned_off():
    code = f"import timm; assert not timm.is_model('edgevit_xs'); import timm_hybrids; {CREATE}"
    succeeds(python(code, env=os.environ | {"TIMM_HYBRIDS_AUTOLOAD": "0"}))


def test_a_failed_registration_warns():
    done = forked_python(
        "import sys; sys.modules['timm_hybrids.models'] = None; import timm; timm.create_model('resnet18')"
    )
    assert done.returncode == 0 and "could not register" in done.stderr


def test_spawned_workers_find_the_models():
    code = """if True:
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(eval, ["__import__('timm').is_model('ceit_nano_24')"])
    """
    succeeds(python(code))


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
def test_any_module_may_be_imported_first():
    """Importing timm imports the models, so each module below them meets a cycle that must be harmless."""
    below = [
        "_timm",
        "contracts",
        "weights.checkpoint",
        "weights.fetch",
        "models.guard",
        "models.ceit",
        "data.preprocess",
        "inference.run",
        "estimators",
    ]
    code = f"""if True:
        import importlib, os, warnings, huggingface_hub.hf_api
        for name in {below}:
            if not os.fork():
                warnings.filterwarnings("error", "timm_hybrids")
                importlib.import_module("timm_hybrids." + name)
                {CREATE}
                os._exit(0)
            assert os.wait()[1] == 0, name
    """
    succeeds(forked_python(code))


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX venv layout")
@pytest.mark.slow
def test_the_wheel_installs_works_and_uninstalls(tmp_path):
    def run(*argv):
        done = subprocess.run(list(map(str, argv)), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 12e6
    venv.create(tmp_path / "env")
    inner = tmp_path / "env/bin/python"
    # torch and timm are borrowed from this environment; its own .pth files do not run through a path entry.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [inner, "-m", "pip", "-q"]
    run(*pip, "install", "--no-deps", "--no-index", "--ignore-installed", wheel)
    code = f"""if True:
        import gc, os; gc.disable(); os.environ["HF_HUB_OFFLINE"] = "1"
        {CREATE}
        timm.create_model("ceit_nano_24", pretrained=True), timm.create_model("hybrid_vit_micro_24", pretrained=True)
        import timm_hybrids; print(timm_hybrids.__file__)
    """
    assert Path(succeeds(run(inner, "-c", code)).strip()).is_relative_to(site)
    # As Python does from 3.15 on, where the .start file takes the .pth file's place.
    (start,) = site.glob("timm_hybrids*.start")
    assert start.with_suffix(".pth").is_file()
    code = f"import pkgutil, sys; pkgutil.resolve_name({start.read_text().strip()!r})(); sys.modules['timm_hybrids']"
    succeeds(python(code, "-S", cwd=site))
    assert run(tmp_path / "env/bin/timm-hybrids", "--version").stdout.startswith("timm-hybrids 0.")
    run(*pip, "uninstall", "-y", "timm-hybrids")
    succeeds(
        run(
            inner,
            "-c",
            "import gc; gc.disable(); import timm; assert not timm.is_model('edgevit_xs')",
        )
    )
