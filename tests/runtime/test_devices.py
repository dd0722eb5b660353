"""Device lookup, available memory, timing, and GPU selection in a mock NVML."""

import sys
from types import SimpleNamespace

import pytest
import torch

from gatbench.errors import InputError
from gatbench.runtime import devices

CPU = torch.device("cpu")
UUIDS = ["GPU-aaaa-0000", "GPU-bbbb-1111", "GPU-cccc-2222"]


class NVMLError(Exception):
    pass


def get_handle_by_uuid(uuid):
    if uuid not in UUIDS:
        raise NVMLError(uuid)
    return UUIDS.index(uuid)


@pytest.fixture
def nvml(monkeypatch):
    """A mock of `pynvml` with three GPUs of one model. GPU i reports 1000 + i bytes in use."""
    module = SimpleNamespace(
        NVMLError=NVMLError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: len(UUIDS),
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID=get_handle_by_uuid,
        nvmlDeviceGetUUID=UUIDS.__getitem__,
        nvmlDeviceGetName=lambda handle: "H100",
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=1000 + handle),
        nvmlSystemGetDriverVersion=lambda: "550.0",
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return module


@pytest.mark.parametrize(
    ("uuid", "visible_devices", "device_index", "expected_index"),
    [
        (UUIDS[2], "0", 0, 2),
        ("GPU-", None, None, 0),
        ("GPU-", None, 2, 2),
        ("GPU-", "1", None, 1),
        ("GPU-", "2, 0", 1, 0),
        ("GPU-", "GPU-aaaa,GPU-cc", 1, 2),
    ],
)
def test_open_nvml_selects_torch_device(nvml, monkeypatch, uuid, visible_devices, device_index, expected_index):
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    driver_version, get_used_bytes = devices.open_nvml(uuid, device_index)
    assert (driver_version, get_used_bytes()) == ("550.0", 1000 + expected_index)


def test_open_nvml_with_mixed_models_uses_index_only_in_pci_order(nvml, monkeypatch):
    nvml.nvmlDeviceGetName = lambda handle: f"model {handle}"
    assert devices.open_nvml("GPU-", 1) is None
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert devices.open_nvml("GPU-", 1)[1]() == 1001


def test_open_nvml_returns_none_for_unknown_gpu_or_missing_library(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-dddd")
    assert devices.open_nvml("GPU-") is None and devices.open_nvml("GPU-dddd") is None
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert devices.open_nvml(UUIDS[0]) is None


def test_find_device_unknown_name_lists_available_devices():
    assert devices.find_device("cpu") == CPU
    with pytest.raises(InputError, match=r"no device 'cuda:99'.*Choose from cpu"):
        devices.find_device("cuda:99")


@pytest.mark.parametrize(("limit", "expected_bytes"), [("5000", 3800), ("max", 10**6), (str(10**9), 10**6)])
def test_get_free_bytes_respects_cgroup_limit(tmp_path, monkeypatch, limit, expected_bytes):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 1200\nfile 700\n")
    monkeypatch.setattr(devices, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    assert devices.get_free_bytes(CPU) == expected_bytes


def test_measure_seconds_returns_mean_per_call(monkeypatch):
    call_seconds = []
    monkeypatch.setattr(devices, "time", SimpleNamespace(perf_counter=lambda: 100 + sum(call_seconds)))
    assert devices.measure_seconds(lambda: call_seconds.append(0.25), CPU, calls=4) == 0.25
    assert len(call_seconds) == 4
