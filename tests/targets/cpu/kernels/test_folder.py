"""The kernel folder."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import autolayout
from autolayout.support.tables import forget_bindings
from autolayout.targets import folder as folders
from autolayout.targets.folder import kernel_folder
from tests.contraction.like_torch import run_script
from tests.marks import needs_compiler
from tests.targets.cpu.kernels.calls import launches

pytestmark = [needs_compiler, pytest.mark.usefixtures("afresh")]


def test_a_later_process_needs_no_compiler(afresh, builds, folder, cache_dir, monkeypatch):
    before = autolayout.stats().compiling_seconds
    assert launches() and builds and autolayout.stats().compiling_seconds > before
    assert list(folder.glob("*.so")) and not list(cache_dir.rglob("*.so"))
    afresh(), builds.clear()
    monkeypatch.setenv("CXX", "none")
    before = autolayout.stats().compiling_seconds
    assert launches() and launches(8, 5) and not builds
    assert autolayout.stats().compiling_seconds == before


@pytest.mark.parametrize("mode", ["frozen", "strict"])
def test_a_mode_that_never_stores_builds_for_itself_alone(mode, afresh, builds, folder):
    launches()
    shutil.rmtree(folder)
    afresh(), builds.clear()
    with autolayout.configure(mode=mode):
        assert launches() and builds and not folder.exists()
    builds.clear(), forget_bindings()
    assert launches() and not builds and list(folder.glob("*.so"))


@pytest.mark.parametrize("damage", [lambda data: data[:300], lambda data: data[:-1] + b"?"])
def test_a_damaged_kernel_is_built_again_and_never_loaded(damage, afresh, builds, folder):
    launches()
    for path in folder.iterdir():  # A file that is loaded must not be written to.
        data = path.read_bytes()
        path.unlink()
        path.write_bytes(damage(data))
    afresh(), builds.clear()
    with pytest.warns(autolayout.AutolayoutWarning, match="damaged kernel"):
        assert launches() and builds
    afresh(), builds.clear()
    assert launches() and not builds


@pytest.mark.parametrize("mode", [0o777, 0o775])
@pytest.mark.parametrize("what", ["folder", "files"])
def test_what_others_can_write_to_is_not_loaded(what, mode, afresh, builds, folder):
    launches()
    for path in [folder] if what == "folder" else folder.iterdir():
        path.chmod(mode)
    before = sorted(folder.iterdir())
    afresh(), builds.clear()
    with pytest.warns(autolayout.AutolayoutWarning, match="others can write"):
        assert launches() and builds
    assert what == "files" or sorted(folder.iterdir()) == before


def test_a_read_only_folder_is_read(afresh, builds, folder, monkeypatch):
    launches()
    afresh(), builds.clear()

    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(type(folder), "touch", refuse)
    assert launches() and not builds
    with pytest.warns(autolayout.AutolayoutWarning, match="Read-only file system"):
        assert launches(3, 3) and builds


def test_the_default_folder_is_private_and_apart_from_the_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("AUTOLAYOUT_KERNELS", "AUTOLAYOUT_CACHE_DIR"):
        monkeypatch.delenv(name)
    autolayout.configure(cache_dir=tmp_path / "autolayout")
    launches()
    (found,) = {path.parent for path in tmp_path.rglob("*.so")}
    assert found.name == "autolayout-kernels" and found.stat().st_mode & 0o077 == 0


def test_its_size_is_bounded_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(folders, "SIZE_LIMIT", 1000)
    monkeypatch.setattr(folders, "_WRITES_PER_TRIM", 1)
    kept = kernel_folder(str(folder))
    folder.mkdir(0o755)
    (folder / "mine.so").write_bytes(bytes(5000))
    for number in range(9):
        os.utime(kept.put(f"{number:032}", bytes([number]) * 300), (number, number))
    assert [n for n in range(9) if kept.find(f"{n:032}", repair=True)] == [5, 6, 7, 8]
    assert (folder / "mine.so").exists()


def test_processes_that_start_together_leave_only_whole_kernels(folder, tmp_path):
    script = "from tests.targets.cpu.kernels.calls import launches; assert launches()"
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(lambda n: run_script(script, AUTOLAYOUT_CACHE_DIR=f"{tmp_path}/{n}"), range(3))
        )
    kept = kernel_folder(str(folder))
    assert set(kept.files()) == set(folder.iterdir()) != set() and not kept.damaged()


def test_a_failing_compiler_is_tried_once_and_quoted(afresh, builds, folder, tmp_path, monkeypatch):
    launches()
    shutil.rmtree(folder)
    afresh(), builds.clear()
    (script := tmp_path / "cxx").write_text("echo 'xcrun: error: no developer tools' >&2; exit 1")
    monkeypatch.setenv("CXX", f"sh {script}")
    with pytest.warns(autolayout.AutolayoutWarning, match="no developer tools.*runs instead"):
        assert not launches()
    tried = len(builds)
    assert not any(launches(batch=batch) for batch in range(400, 410))
    assert len(builds) == tried <= 4


def test_a_thread_that_outlives_the_main_one_can_compile():
    script = """
        import threading
        from tests.targets.cpu.kernels.calls import launches

        def late():
            threading.main_thread().join()
            print(len(launches()))

        threading.Thread(target=late).start()
    """
    assert int(run_script(script)) > 0


def test_a_child_that_is_forked_during_a_build_does_not_hold_it_up():
    script = """
        import os, signal, time
        from autolayout.targets.cpu.kernels import compiler

        signal.alarm(30)
        with compiler.scratch_folder() as folder:
            if not (child := os.fork()):
                time.sleep(40)
                os._exit(0)
        os.kill(child, signal.SIGKILL)
        assert not folder.exists()
    """
    run_script(script)
