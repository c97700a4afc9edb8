"""The manual's code runs, its commands parse, its links lead somewhere, and it lists the API."""

import argparse
import inspect
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

import fastattn
from benchmarks import traffic
from fastattn import cli
from tests.distributed.ranks import LOOPBACK

ROOT = Path(__file__).parents[1]
MANUAL = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))
PAGES = ["README.md", "CONTRIBUTING.md", *MANUAL, "benchmarks/results/README.md"]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INLINE_COMMAND = re.compile(r"`((?:make|python3?|fastattn c\w+|pip|\S+\.sh) [^`]+)`")
EXTRAS = {
    "benchmarks.report": "matplotlib",
    "examples/": "matplotlib sacrebleu safetensors sentencepiece",
    "from_pretrained": "transformers",
    "peft": "peft",
    "plot_attention": "matplotlib",
    "sentence_transformers": "sentence_transformers",
}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def blocks(page, language):
    """Each is behind as many blank lines as make a traceback give its line in the page."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in FENCE.finditer(text)
        if block[1] == language
    ]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*arguments, **variables):
    """A fresh process, which imports this checkout and has no interpreter installed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""} | variables
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def skip_without_extras(code):
    """A bare machine with a GPU may lack what `make test` installs."""
    for user, packages in EXTRAS.items():
        for package in packages.split() if user in code else ():
            pytest.importorskip(package)


# Python blocks


def needs(block):
    if "init_process_group" in block:
        return "ranks"
    if re.search(r"(?<!Seq2SeqTransformer)\.from_pretrained|SentenceTransformer\(", block):
        return "a download"
    return "nothing"


def each_page_that_needs(what):
    found = {p: [block for block in blocks(p, "python") if needs(block) == what] for p in PAGES}
    cases = [pytest.param(page, sources, id=page) for page, sources in found.items() if sources]
    assert cases
    return pytest.mark.parametrize(("page", "sources"), cases)


def run(page, sources):
    skip_without_extras("".join(sources))
    namespace = {"__name__": "__main__"}
    for source in sources:
        exec(compile(source, ROOT / page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_python_or_shell(page):
    languages = [language for language, _ in FENCE.findall(read(page))]
    assert set(languages) <= {"python", "sh"}
    assert read(page).count("```") == 2 * len(languages)  # so none is indented or left open


@each_page_that_needs("nothing")
def test_the_python_runs(page, sources):
    run(page, sources)


def test_the_recipes_of_an_earlier_release_run():
    page = "tests/released/0.2.0/recipes.md"
    sources = blocks(page, "python")
    assert len(sources) == 4
    run(page, sources)


@pytest.mark.download
@each_page_that_needs("a download")
def test_the_python_that_downloads_runs(page, sources):
    try:
        with fastattn.explain() as choices:
            run(page, sources)
    except OSError as error:
        pytest.skip(f"can't download the model: {error}")
    assert "the stack runs packed" in {each.reason for each in choices}
    assert not [each for each in choices if each.op == "layer"]  # none kept its own code


@pytest.mark.slow
@each_page_that_needs("ranks")
def test_the_python_for_several_gpus_runs_as_one_rank(page, sources):
    Path("page.py").write_text("".join(sources))
    torchrun = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    python("page.py", **torchrun, **LOOPBACK)


@pytest.mark.slow
def test_the_balance_of_compute_and_traffic_is_the_scripts(capsys):
    traffic.report("base")
    balances = re.findall(r"balance at ([\d,]+)", capsys.readouterr().out)
    assert len(balances) == 2
    assert all(f"from {tokens} " in prose("docs/fine-tuning.md") for tokens in balances)


# Commands. Most take minutes, a GPU or a corpus, so they stop once their own parser has taken them.
# Other tests run each program at a small size.


def commands():
    for page in PAGES:
        lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
        for line in lines + INLINE_COMMAND.findall(prose(page)):
            if words := shlex.split(line.partition(" > ")[0], comments=True):
                yield shlex.join(words)


class Parsed(BaseException):
    pass


def assert_parses(program, arguments):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args, **kwargs):
        parse(*args, **kwargs)
        raise Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", ["program", *arguments])
        program()


def check_python(first, *arguments):
    if first != "-m":
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend((ROOT / first).parent)
            assert_parses(runpy.run_path(str(ROOT / first))["main"], arguments)
        return
    module, *arguments = arguments
    if module == "fastattn.testing.strict_interpreter":
        Path(*arguments).write_text(ON_THE_KERNELS)
        assert python("-m", module, *arguments).startswith("[[-1.0, 1.0]]\nlayer_norm_forward")
    elif arguments:
        assert_parses(import_module(module).main, arguments)
    else:
        assert find_spec(module)


ON_THE_KERNELS = """
import torch, fastattn

with fastattn.use_backend("triton"):
    print(fastattn.add_layer_norm(torch.tensor([[0.0, 2.0]]), None, eps=0.0).tolist())
"""


def check_fastattn(*arguments):
    if arguments[0] == "check":  # a name that picks no case is an error
        assert cli.main([*arguments, "--list"]) == 0
    elif arguments[0] == "bench":  # whose flags depend on the operation
        assert import_module("fastattn.cli.bench.flags").parse(arguments[1], arguments[2:]).points
    else:
        assert_parses(cli.main, arguments)


def check_torchrun(*arguments):
    options = import_module("torch.distributed.run").parse_args(arguments)
    check_python(options.training_script, *options.training_script_args)


def check_pytest(folder, *arguments):
    parser = argparse.ArgumentParser()
    group = SimpleNamespace(addoption=parser.add_argument)
    import_module(f"{folder}.conftest").pytest_addoption(SimpleNamespace(getgroup=lambda _: group))
    parser.parse_args(arguments)


def check_make(target, *settings):
    rule = re.search(rf"^{target}:.*\n(\t.*\n)+", read("Makefile"), re.MULTILINE)
    assert rule, f"the Makefile has no target {target}"
    assert all(f"$({setting.partition('=')[0]})" in rule[0] for setting in settings)


def check_pip(verb, requirement, *others):
    """`make test-installs` does the installing."""
    assert all(f'"{each}"' in read("pyproject.toml") for each in others)  # so the tests have them
    if requirement.startswith("triton"):
        assert verb == "install" and requirement == f"triton>={fastattn.backend.OLDEST_TRITON}"
        return
    extra = re.fullmatch(r"\.(?:\[(\w+)\])?", requirement)[1]
    assert verb == "install" and (extra is None or f"\n{extra} = [" in read("pyproject.toml"))


def check_cp(source, destination):
    assert Path(source).name in read("benchmarks/on_gpu.py")
    assert (ROOT / destination).parent.is_dir()


CHECKS = {
    "cp": check_cp,
    "fastattn": check_fastattn,
    "make": check_make,
    "pip": check_pip,
    "pytest": check_pytest,
    "python": check_python,
    "python3": check_python,
    "torchrun": check_torchrun,
}


@pytest.mark.parametrize("command", sorted(set(commands())))
def test_the_command_is_taken(command):
    skip_without_extras(command)
    program, *arguments = shlex.split(command)
    CHECKS[program](*arguments)


# Links and names


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


@pytest.mark.parametrize("page", [*PAGES, "tests/compiled/ptx_runner/README.md"])
def test_links_resolve(page):
    for path, anchor in links(page):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_named_files_exist(page):
    folders = "benchmarks|docs|examples|fastattn|kernels|tests"
    paths = re.findall(rf"`((?:{folders})/[\w/.]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page():
    assert set(MANUAL) <= {path for path, _ in links("README.md")}


def public_names(package):
    for name in package.__all__:
        thing = getattr(package, name)
        if thing is fastattn.integrations.transformers:
            yield from (f"transformers.{name}" for name in thing.__all__)
            continue
        yield name
        if inspect.ismodule(thing):
            yield from public_names(thing)


def test_the_manual_shows_every_public_name():
    code = " ".join(re.findall(r"`([^`]+)`", "".join(map(prose, MANUAL))))
    assert [name for name in public_names(fastattn) if not re.search(rf"\b{name}\b", code)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/upgrading.md"])
def test_dotted_names_exist(page):
    for name in re.findall(r"`(fastattn(?:\.\w+)+)", prose(page)):
        pkgutil.resolve_name(name)


def test_the_source_names_only_pages_that_exist():
    folders = "benchmarks", "examples", "fastattn", "kernels"
    source = "".join(read(path) for top in folders for path in (ROOT / top).rglob("*.py"))
    assert set(re.findall(r"docs/[\w-]+\.md", source)) <= set(MANUAL)
