"""`gatbench verify` reports a verdict even if the kernel crashes, exits or hangs."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from gatbench.cli import main

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "mailbox_udf.py"
KERNEL_SOURCE = """
import ctypes, os, time
from gatbench import Unsupported
from gatbench.variants.reference import attend

def print_and_attend(*arguments):
    print("noise")
    os.write(1, b"noise")
    return attend(*arguments)

def segfault_on_block(graph, *other_arguments):
    if graph.num_src != graph.num_dst:
        ctypes.string_at(0)
    return attend(graph, *other_arguments)

def exit_process(*arguments):
    os._exit(0)

def raise_unsupported(*arguments):
    raise Unsupported("Requires CUDA.")

def block_forever(*arguments):
    time.sleep(3600)
"""


def run_verify_command(*arguments):
    return CliRunner().invoke(main, ["verify", "--quick", *map(str, arguments)])


@pytest.fixture(scope="module")
def kernel_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.py"
    path.write_text(KERNEL_SOURCE)
    return path


def test_command_exits_0_and_discards_kernel_output(kernel_path, capfd, monkeypatch):
    dist_info = kernel_path.with_name("noisy-1.0.dist-info")
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: noisy\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[gatbench.variants]\nverbose = kernels:print_and_attend\n")
    monkeypatch.syspath_prepend(kernel_path.parent)
    options = ["--score=gatv2", "--score=dot", "--dtype=float64", "--forward-only"]
    result = run_verify_command("--variant", "verbose", "--variant", EXAMPLE_PATH, *options)
    assert result.exit_code == 0, result.output
    assert result.stdout.count("PASS") == 2 and "PASS verbose (gatv2, cpu, forward only)" in result.stdout
    assert "SKIP verbose (dot, cpu, forward only) is not available: The kernel does not declare" in result.stdout
    assert "noise" not in result.output + capfd.readouterr().out


def test_command_reports_verdict_for_each_crashing_kernel(kernel_path):
    crashing_module = kernel_path.with_name("crash_on_import.py")
    crashing_module.write_text("import ctypes\nctypes.string_at(0)\n")
    variants = [f"{kernel_path}:{name}" for name in ("segfault_on_block", "exit_process", "raise_unsupported")]
    variants += [crashing_module, "reference"]
    result = run_verify_command("--dtype", "float32", *(f"--variant={variant}" for variant in variants))
    assert result.exit_code == 1
    segfault_report, exit_report, skip_report, import_report = result.stdout.split("FAIL ")[1:]
    assert "SIGSEGV" in segfault_report and "as many destinations as sources" in segfault_report
    assert "smallest graph: Graph(src=[" in segfault_report
    assert "Exited with code 0" in exit_report
    assert "Requires CUDA." in skip_report and "nothing was checked" in skip_report
    assert "being imported" in import_report and "PASS reference" in import_report


def test_command_fails_on_timeout(kernel_path):
    result = run_verify_command("--variant", f"{kernel_path}:block_forever", "--timeout", 2)
    assert result.exit_code == 1
    assert "longer than --timeout" in result.stdout and " 2 s" in result.stdout


@pytest.mark.parametrize(
    ("option", "value"),
    [("variant", "fusde"), ("variant", "missing.py:attend"), ("score", "gat3"), ("dtype", "int8"), ("device", "tpu")],
)
def test_command_exits_2_and_names_invalid_value(option, value):
    result = run_verify_command(f"--{option}", value)
    assert result.exit_code == 2
    assert value in result.output and "Traceback" not in result.output


def test_command_reports_library_that_fails_to_load_as_not_available(tmp_path, monkeypatch):
    for library in ("dgl", "torch_geometric"):
        (tmp_path / f"{library}.py").write_text(f"raise OSError('lib{library}.so is corrupt')")
    monkeypatch.syspath_prepend(tmp_path)
    result = run_verify_command("--variant=udf", "--variant=pyg", "--variant=reference", "--dtype=float32")
    assert result.exit_code == 0, result.output
    udf_report, pyg_report, reference_report = result.stdout.splitlines()
    assert "is not available" in udf_report and "libdgl.so is corrupt" in udf_report
    assert "is not available" in pyg_report and "libtorch_geometric.so is corrupt" in pyg_report
    assert reference_report.startswith("PASS")


def test_command_exits_2_if_no_implementation_is_available(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text("from gatbench import Unsupported\nraise Unsupported('Requires Triton.')\n")
    result = run_verify_command("--variant", path)
    assert result.exit_code == 2
    assert "Requires Triton." in result.output and "Nothing was verified" in result.output
