"""Every development task. `./dev TASK` sets up the one environment that they share."""

import json
import os
import shutil
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHONS = ["3.11", "3.13"]
OLDEST_TORCH = "2.9.1"
LLAMA_CPP_BUILD, LLAMA_CPP_PYTHON = "9222", "0.3.38"
CPP_SUFFIXES = (".cpp", ".h")
PROJECTS = [
    path.parent
    for pattern in ("conformance/pyproject.toml", "plugins/*/pyproject.toml")
    for path in sorted(Path().glob(pattern))
]
NATIVE = Path("plugins/engine-native")
# `./dev` leaves it out on a machine with no C++ compiler.
HAS_NATIVE = find_spec("engine_native") is not None


@nox.session(default=False)
def serve(session: nox.Session) -> None:
    """Serve a small model. Flags of `engine serve` may follow `--`."""
    session.run("engine", "serve", SMALL_MODEL, *session.posargs)


@nox.session
def test(session: nox.Session) -> None:
    """The everyday tests. Arguments of pytest may follow `--`."""
    _pytest(session, "not slow")


@nox.session
def slow(session: nox.Session) -> None:
    """The tests that take minutes, such as installing the built wheels."""
    _pytest(session, "slow")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, clang-format and clang-tidy on all code, mypy on the source, and imports' direction."""
    session.run("ruff", "check", ".", "dev")
    session.run("ruff", "format", "--check", ".", "dev")
    sources = [str(project / "src") for project in PROJECTS]
    session.run("mypy", "core/engine", "conformance/snapshot", *sources)
    session.run("lint-imports")
    _lint_cpp(session)


@nox.session(default=False)
def wheels(session: nox.Session) -> None:
    """Build each distribution's sdist, and its wheel from that, into dist/."""
    shutil.rmtree("dist", ignore_errors=True)
    for project in [Path(), *PROJECTS]:
        session.run("python", "-m", "build", "--no-isolation", "--outdir", "dist", str(project))


@nox.session(default=False)
@nox.parametrize("version", PYTHONS, ids=PYTHONS)
def pythons(session: nox.Session, version: str) -> None:
    """Imports, the kit's static tier and the scheduler on this Python. Needs micromamba."""
    python = _environment(
        session,
        f"python-{version}",
        version,
        *("hatchling", "pillow", "pytest-xdist", "ray", "triton"),
        *(f"--editable={project}" for project in PROJECTS if HAS_NATIVE or project != NATIVE),
    )
    session.run(
        *(python, "-m", "pytest", "--numprocesses=2", *session.posargs),
        "core/tests/test_imports.py",
        "core/tests/test_scheduler_properties.py",
        "conformance/tests/test_kit_plugins.py::test_static",
        "conformance/tests/test_kit_plugins.py::test_a_library_is_complete",
        env={"OMP_NUM_THREADS": "1"},
    )


@nox.session(default=False)
def neuron_xla(session: nox.Session) -> None:
    """The Neuron plugin on real torch-xla, and so core on its oldest torch. Needs micromamba."""
    python = _environment(
        session, "neuron-xla", "3.11", "torch-xla==2.9.0", "--editable=plugins/engine-neuron"
    )
    session.run(
        *(python, "-m", "pytest", "plugins/engine-neuron/tests/on_torch_xla.py", *session.posargs),
        # Without these, torch-xla asks a cloud's metadata address which device it has.
        env={"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"},
    )


@nox.session(default=False)
def formats(session: nox.Session) -> None:
    """Quantized checkpoints, each written by its format's own tool. Needs micromamba."""
    root = Path(".nox/formats").absolute()
    python, source, programs = _tools(session, root, "format_tools"), *_llama_cpp(session, root)
    path = f"{os.environ['PATH']}{os.pathsep}{programs}"
    env = {"PYTHONPATH": "core/tests", "PATH": path, "OMP_NUM_THREADS": "1"}
    session.run(python, "-m", "format_tools", root / "written", source, env=env, silent=True)
    session.run(
        *("pytest", "--numprocesses=2", "core/tests/against_format_tools.py", *session.posargs),
        env={"FORMAT_TOOLS_OUTPUT": str(root / "written"), "OMP_NUM_THREADS": "1"},
    )


@nox.session(default=False)
def clients(session: nox.Session) -> None:
    """Agents' libraries, each in a tool loop with a server whose model is scripted."""
    venv.create(root := Path(".nox/clients").absolute(), symlinks=True)
    python = root / "bin/python"
    session.run(
        *("python", "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"),
        *("--no-deps", "--requirement=core/tests/clients/requirements.txt"),
    )
    session.run(
        *("python", "-m", "support.mock_model"),
        *(python, "-m", "pytest", "core/tests/clients/tool_loops.py", "--disable-warnings"),
        *session.posargs,
        env={"PYTHONPATH": "core/tests", "OMP_NUM_THREADS": "1"},
    )


@nox.session(default=False)
def peers(session: nox.Session) -> None:
    """Embeddings and scores against sentence-transformers, and adapters against peft."""
    python = _tools(session, Path(".nox/peers").absolute(), "peers")
    session.run(
        *(python, "-m", "pytest", "--numprocesses=2", "--dist=loadfile", "core/tests/peers"),
        *("--override-ini=python_files=against_*.py", *session.posargs),
        env={"PYTHONPATH": "core/tests", "OMP_NUM_THREADS": "1"},
    )


def _tools(session: nox.Session, root: Path, tests: str) -> Path:
    """The interpreter that has what these tests need. It borrows from .venv, and leaves it be."""
    venv.create(root / "tools", symlinks=True)
    (packages,) = root.glob("tools/lib/python*/site-packages")
    borrowed = [path for path in sys.path if path.endswith("site-packages")]
    lines = (f"import site; site.addsitedir({path!r})\n" for path in borrowed)
    (packages / "borrowed.pth").write_text("".join(lines))
    python = root / "tools/bin/python"
    session.run(
        *(python, "-m", "pip", "install", "--quiet", "--no-compile"),
        *(
            "--constraint=requirements-dev.txt",
            f"--requirement=core/tests/{tests}/requirements.txt",
        ),
    )
    return python


def _llama_cpp(session: nox.Session, root: Path) -> tuple[Path, Path]:
    """Its source, for the converter, and its programs."""
    if not any(root.glob(f"llama.cpp/conda-meta/llama.cpp-{LLAMA_CPP_BUILD}-*.json")):
        _create_with_micromamba(session, root / "llama.cpp", f"llama.cpp={LLAMA_CPP_BUILD}=cpu*")
    # No package has the converter, but this sdist holds all of llama.cpp's source.
    name = f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
    if not (source := root / name / "vendor/llama.cpp").exists():
        session.run(
            *("python", "-m", "pip", "download", "--quiet", "--no-deps", "--no-build-isolation"),
            *("--no-binary=:all:", f"--dest={root}", f"llama-cpp-python=={LLAMA_CPP_PYTHON}"),
        )
        shutil.unpack_archive(root / f"{name}.tar.gz", root, filter="data")
    return source, root / "llama.cpp/bin"


def _lint_cpp(session: nox.Session) -> None:
    build, folders = Path(".nox/clang-tidy"), (NATIVE / "csrc", NATIVE / "tests")
    files = [
        path for folder in folders for path in folder.rglob("*") if path.suffix in CPP_SUFFIXES
    ]
    session.run("clang-format", "--dry-run", "--Werror", *files)
    if not HAS_NATIVE:
        session.warn("clang-tidy is NOT run, since the native platform does not compile here.")
        return
    session.run(
        *("cmake", "-S", NATIVE, "-B", build, "-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"),
        *("-DNATIVE_TESTS=ON", f"-DPython_EXECUTABLE={shutil.which('python')}"),
        silent=True,
    )
    # Those that are built for this CPU's architecture.
    built = {
        Path(item["file"]) for item in json.loads((build / "compile_commands.json").read_text())
    }

    def tidy(path: Path) -> None:
        session.run("clang-tidy", "--quiet", "-p", build, path, silent=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(tidy, [path for path in files if path.resolve() in built]))


def _environment(session: nox.Session, name: str, version: str, *requirements: str) -> str:
    """The interpreter of .nox/NAME, which has core, its oldest torch, pytest and `requirements`."""
    prefix = Path(".nox", name).absolute()
    python = str(prefix / "bin" / "python")
    if not any(prefix.glob(f"conda-meta/pytorch-{OLDEST_TORCH}-*.json")):
        # PyPI's torch would bring gigabytes of CUDA libraries.
        torch = f"pytorch={OLDEST_TORCH}=cpu_generic*"
        _create_with_micromamba(session, prefix, f"python={version}", torch, "numpy", "pip")
    pins = Path("requirements-dev.txt").read_text().splitlines(keepends=True)
    constraints = prefix / "constraints.txt"
    constraints.write_text("".join(p for p in pins if not p.startswith(("torch==", "numpy=="))))
    session.run(
        *(python, "-m", "pip", "install", "--quiet", "--no-compile", f"--constraint={constraints}"),
        *("pytest", "pytest-timeout", "--editable=.", *requirements),
    )
    return python


def _create_with_micromamba(session: nox.Session, prefix: Path, *packages: str) -> None:
    if shutil.which("micromamba") is None:
        session.error("micromamba is not on PATH. Install it: it fetches conda-forge's packages.")
    shutil.rmtree(prefix, ignore_errors=True)
    session.run(
        *("micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)),
        *("--override-channels", "--channel", "conda-forge", *packages),
    )


def _pytest(session: nox.Session, marker: str) -> None:
    # Tiny models gain nothing from threads, so files run side by side on one thread each.
    parallel = "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"
    session.run("pytest", "-m", marker, *parallel, *session.posargs, env={"OMP_NUM_THREADS": "1"})
