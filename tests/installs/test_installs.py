"""The last commit as users get it: built, installed and run away from the checkout.

`make test-installs` runs these. Each build fetches setuptools, so they need a package index.
"""

import re
import stat
import sys
import tarfile
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.installs.environment import Environment, run

SMALLEST = "--batch=1 --max-length=4 --layers=1 --width=16 --heads=1 --feed-forward=16".split()
SMALLEST.append("--no-cpu-times")
REMEDY = "on Linux, run `pip install 'triton>=3.6'`"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("installs")


def clone_into(path):
    run("git", "clone", "--quiet", Path(__file__).parents[2], path, cwd=path.parent)
    return path


@pytest.fixture(scope="module")
def clone(folder):
    return clone_into(folder / "clone")


@pytest.fixture(scope="module")
def wheel(clone, folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def sdist(folder):
    unbuilt = clone_into(folder / "unbuilt")  # an earlier build's list of files would be reused
    build = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    run(sys.executable, "-c", build, cwd=unbuilt)
    (built,) = folder.glob("*.tar.gz")
    return built


@pytest.fixture(scope="module")
def shipped(clone):
    """The files that an installed package must hold, no more and no fewer."""
    tracked = run("git", "ls-files", "fastattn", "kernels", cwd=clone).split()
    tracked.remove("fastattn/kernels")  # the symlink
    return sorted(re.sub("^kernels/", "fastattn/kernels/", name) for name in tracked)


@pytest.fixture(scope="module")
def without_triton(folder, wheel):
    return Environment(folder / "without_triton", wheel, without=["triton"])


def test_the_wheel_holds_each_file_of_the_package_once_and_nothing_else(wheel, shipped):
    with zipfile.ZipFile(wheel) as archive:
        members = archive.infolist()
    names = sorted(member.filename for member in members if ".dist-info/" not in member.filename)
    assert names == shipped and "fastattn/py.typed" in names
    assert not any(stat.S_ISLNK(member.external_attr >> 16) for member in members)


def test_the_sdist_holds_what_builds_the_wheel(sdist):
    with tarfile.open(sdist) as archive:
        members = [member for member in archive if not member.isdir()]
    assert all(member.isfile() for member in members)
    names = {member.name.split("/", 1)[1] for member in members}
    assert "fastattn/py.typed" in names
    folders = {name.split("/")[0] for name in names if "/" in name}
    assert folders == {"fastattn", "fastattn.egg-info", "kernels"}


@needs_triton
@pytest.mark.parametrize("source", ["wheel", "sdist", "clone"], ids=["wheel", "sdist", "git"])
def test_each_source_installs_the_same_files_and_the_command(request, tmp_path, shipped, source):
    path = request.getfixturevalue(source)
    environment = Environment(tmp_path, f"git+{path.as_uri()}" if source == "clone" else path)
    files = (file for file in environment.packages.glob("fastattn/**/*") if file.is_file())
    assert sorted(str(file.relative_to(environment.packages)) for file in files) == shipped
    environment.pip("check")
    assert environment.run("fastattn", "--version").startswith("fastattn ")


@needs_triton
def test_compare_runs_the_installed_kernels(tmp_path, wheel):
    assert_compares_kernels(Environment(tmp_path, wheel).run("fastattn", "compare", *SMALLEST))


def assert_compares_kernels(output):
    assert "gradients agree" in output and "No kernel runs" not in output, output
    stock, ours = re.search(r"launches +(\d+) +(\d+)", output).groups()
    assert int(ours) < int(stock)


SHAPES = {
    "add_layer_norm": "4,16",
    "add_rms_norm": "4,16",
    "additive_attention": "1,2,3,16",
    "apply_rotary": "1,1,8,16",
    "attention": "1,1,8,16",
    "feed_forward": "4,16,16",
    "gated_feed_forward": "4,16,16",
    "linear_cross_entropy": "4,16,10",
    "scaled_dot_product_attention": "1,1,8,16",
    "varlen_attention": "2,1,8,16",
}
A_USERS_SCRIPT = f"""
import torch, fastattn
from fastattn.cli import main
from fastattn.models import Seq2SeqRNN, Seq2SeqRNNConfig

for name in fastattn.functional.__all__:
    assert main(["bench", name, "--shape", {SHAPES}[name], "--against", "pytorch"]) == 0


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(16, 1, 16, batch_first=True)
        self.head = torch.nn.Linear(16, 3)

    def forward(self, x):
        return dict(tags=self.head(self.layer(x)))


comparison = fastattn.compare(Tagger(), (torch.randn(1, 4, 16),))
assert comparison.agrees, comparison
print(comparison)

Seq2SeqRNN(config := Seq2SeqRNNConfig(8, d_model=4)).save_pretrained("saved")
assert Seq2SeqRNN.from_pretrained("saved").config == config
"""


@needs_triton
def test_from_the_wheel_a_user_benches_compares_and_saves(tmp_path, wheel):
    environment = Environment(tmp_path, wheel)
    output = environment.run("python", "-c", A_USERS_SCRIPT)
    assert output.count("fastattn agrees with float64 in every check") == len(SHAPES)
    stock, ours = re.search(r"launches +(\d+) +(\d+)", output).groups()
    assert int(ours) < int(stock)
    output = environment.run("fastattn", "bench", "attention", "--plot", "a.png", status=2)
    assert "--plot needs matplotlib" in output


BESIDE_HUGGING_FACE = """
import importlib, pkgutil, sys
import torch, fastattn
from fastattn.cli import main
from fastattn.testing import launches, machine

device = machine.prepare().device
import transformers

config = transformers.BertConfig(
    vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16
)
fastattn.integrations.transformers.register()
model = transformers.AutoModel.from_config(config, attn_implementation="fastattn").to(device)
assert callable(sys.modules["kernels"].get_kernel)  # transformers imported it, and got its own

with fastattn.use_backend("triton"), launches.recorded_launches() as names:
    model(torch.tensor([[1, 2, 3]], device=device))
assert names == ["attention_forward"], names
for module in pkgutil.walk_packages(fastattn.kernels.__path__, "fastattn.kernels."):
    assert importlib.import_module(module.name).__file__.startswith(sys.prefix)
sys.exit(main(sys.argv[1:]))
"""


@needs_triton
def test_beside_hugging_faces_kernels(tmp_path, wheel):
    environment = Environment(tmp_path, wheel, extra="transformers")
    environment.link("kernels")
    environment.pip("check")
    output = environment.run("python", "-c", BESIDE_HUGGING_FACE, "compare", *SMALLEST)
    assert_compares_kernels(output)


@pytest.mark.parametrize(("build", "triton"), [("rocm7.2", "triton-rocm"), ("xpu", "triton-xpu")])
def test_installing_leaves_another_vendors_triton_alone(tmp_path, wheel, build, triton):
    environment = Environment(tmp_path, wheel, without=["torch", "triton"])
    environment.pretend("torch", f"2.11.0+{build}", requires=[triton])
    environment.pretend(triton, "3.6.0", package="triton")
    environment.pip("uninstall", "--yes", "fastattn")
    output = environment.pip("install", "--no-compile", wheel)
    assert re.search(r"^Successfully installed fastattn-\S+$", output, re.MULTILINE), output
    assert (environment.packages / "triton/__init__.py").read_text() == "__version__ = '3.6.0'\n"


def test_no_extra_asks_for_triton(without_triton):
    (installed,) = metadata.distributions(name="fastattn", path=[str(without_triton.packages)])
    names = {Requirement(requirement).name for requirement in installed.requires}
    assert {"torch", "pytest"} <= names and "triton" not in names


ON_THE_REFERENCE = """
import torch, fastattn

layer = fastattn.nn.TransformerEncoderLayer(16, 2, 16)
x = torch.randn(3, 2, 16)
with fastattn.explain() as choices:
    fastattn.nn.LuongAttention(16, score="concat")(layer(x), x)[0].sum().backward()
assert all(parameter.grad is not None for parameter in layer.parameters())
print(*{f"{choice.backend}: {choice.reason}" for choice in choices})
"""


def test_without_triton_the_layers_take_the_reference(without_triton):
    output = without_triton.run("python", "-c", ON_THE_REFERENCE)
    assert output == f"reference: Triton is not installed ({REMEDY})\n"


def test_without_triton_the_commands_say_so(without_triton):
    output = without_triton.run("fastattn", "compare", *SMALLEST)
    assert "No kernel runs, because Triton is not installed" in output
    assert "gradients agree" in output
    output = without_triton.run("fastattn", "check", status=2)
    assert f"no kernel can run here, because Triton is not installed ({REMEDY})" in output


def test_a_triton_that_is_too_old_is_not_used(tmp_path, wheel):
    environment = Environment(tmp_path, wheel, without=["triton"])
    environment.pretend("triton", "3.5.1", package="triton")
    output = environment.run("fastattn", "check", status=2)
    assert f"no kernel can run here, because Triton 3.5.1 is too old ({REMEDY})" in output


def test_another_vendors_triton_is_used(tmp_path, wheel):
    environment = Environment(tmp_path, wheel, without=["triton"])
    environment.pretend("triton-rocm", "3.6.0", package="triton")
    output = environment.run(
        "python", "-c", "import fastattn as f; print(f.backend.TRITON_OBSTACLE)"
    )
    assert output == "None\n"


PUBLIC_NAMES = """
import inspect, fastattn

for module in (fastattn, fastattn.functional, fastattn.models, fastattn.nn):
    for name in module.__all__:
        if not inspect.ismodule(getattr(module, name)):
            print(f"{module.__name__}.{name}")
print("fastattn.integrations.transformers.register")
"""
CALLS = """
import torch, fastattn

x = torch.ones(1, 1, 2, 16)
fastattn.attention(x, x, x).shape
fastattn.attention(x, x, x, need_weights=True)[1].shape
fastattn.add_layer_norm(x, None).shape
fastattn.add_layer_norm(x, None, return_sum=x.requires_grad)
fastattn.convert(torch.nn.Transformer()).generate_square_subsequent_mask(2)
fastattn.attention(x, x, x, causal="yes")  # wrong
fastattn.feed_forward(x, x)  # wrong
fastattn.use_backend("cuda")  # wrong
fastattn.nn.BahdanauAttention("16")  # wrong
fastattn.nn.TransformerEncoderLayer("16", 2)  # wrong
"""


@pytest.fixture(scope="module")
def typed(without_triton):
    """What mypy makes of a user's script: the lines that it flags, and each public name's type."""
    without_triton.link("matplotlib")  # or the figure that plot_attention returns is Any
    names = without_triton.run("python", "-c", PUBLIC_NAMES).split()
    lines = [*CALLS.splitlines(), *(f"reveal_type({name})" for name in names)]
    (without_triton.root / "user.py").write_text("\n".join(lines))
    command = "-m", "mypy", "--python-executable", without_triton.python, "user.py"
    output = run(sys.executable, *command, cwd=without_triton.root, status=1)
    flagged = {lines[int(n) - 1] for n in re.findall(r"user.py:(\d+): error", output)}
    types = re.findall(r'Revealed type is "(.*)"', output)
    return flagged, dict(zip(names, types, strict=True))


def test_mypy_flags_the_wrong_calls_and_no_others(typed):
    assert typed[0] == {line for line in CALLS.splitlines() if line.endswith("# wrong")}


def test_mypy_sees_the_parameters_of_every_public_name(typed):
    for name, signature in typed[1].items():
        assert signature.startswith(("def ", "Overload(")) and "*args: Any" not in signature, name


def test_no_public_function_returns_any(typed):
    assert [name for name, signature in typed[1].items() if "-> Any" in signature] == []
