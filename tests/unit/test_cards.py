"""AMD, Intel and unified-memory machines, from trees like their /sys."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamad.hardware import host, nvidia
from llamad.hardware.machine import Machine
from llamad.hardware.sysfs import Sysfs
from llamad.launch.pinning import pin
from llamad.llamacpp.devices import parse_devices
from llamad.memory.cards import NVIDIA, Card, CardMissing, Offer, best_offers, find, match
from llamad.problems import Invalid
from tests.support import sysfs
from tests.support.sysfs import GIB

XTX, RX580, IGPU, ARC = "0000:0c:00.0", "0000:03:00.0", "0000:00:02.0", "0000:06:00.0"
NVIDIAS = [
    Card(NVIDIA, "0000:01:00.0", "NVIDIA GeForce RTX 3090 Ti", "GPU-aa11", minor=2),
    Card(NVIDIA, "0000:0a:00.0", "NVIDIA GeForce RTX 3090", "GPU-aa22", minor=0),
    Card(NVIDIA, "0000:0b:00.0", "Tesla P40", "GPU-bb33", minor=1),
]


@pytest.fixture(autouse=True)
def no_real_driver(monkeypatch):
    monkeypatch.setattr(nvidia, "present", lambda: False)


@pytest.fixture
def mixed(tmp_path):
    """Two Radeons, which ROCm counts against PCI order, an Arc card and Intel graphics."""
    sysfs.names(tmp_path)
    sysfs.amd(tmp_path, XTX, "0x744c", 128, 1, 24 * GIB, unique=0xABC)
    sysfs.amd(tmp_path, RX580, "0x67df", 131, 2, 8 * GIB, memory=(256, 2000, 80003))
    sysfs.pci(tmp_path, IGPU, "0x8086", "0xa780", "i915", 129)
    hwmon = {"hwmon/hwmon5/energy1_input": 0, "hwmon/hwmon5/power1_max": 190_000_000, "hwmon/hwmon5/temp2_input": 47000}
    hwmon["hwmon/hwmon5/power1_cap"] = 380_000_000
    sysfs.pci(tmp_path, ARC, "0x8086", "0xe20b", "xe", 130, hwmon)
    sysfs.udev_name(tmp_path, ARC, "Battlemage G21 [Arc B580]")
    sysfs.pci(tmp_path, "0000:0c:00.1", "0x1002", "0xab30", "snd_hda_intel", kind="0x040300")
    sysfs.pci(tmp_path, "0000:0d:00.0", "0x10de", "0x2204", "vfio-pci")
    return Machine(Sysfs(tmp_path))


def offers(machine, listing):
    return best_offers(match(parse_devices(listing), machine.cards()))


def test_cards_are_listed_in_pci_order_with_what_is_known(mixed):
    cards = mixed.cards()
    assert [(card.address, card.name, card.total, card.integrated) for card in cards] == [
        (IGPU, "Intel a780", None, True),
        (RX580, "Radeon RX 580 Series", 8 * GIB, False),
        (ARC, "Intel Arc B580", None, False),
        (XTX, "AMD Radeon RX 7900 XTX", 24 * GIB, False),
    ]
    assert [round(card.bandwidth) for card in cards] == [0, 256, 0, 959]
    assert [card.address for card in find([2, 0, "a780"], cards)] == [XTX, RX580, IGPU]
    assert find(["GPU-0000000000000abc"], cards)[0].address == XTX
    readings = mixed.read(cards, [])
    assert readings[cards[3].id] == nvidia.Reading(GIB // 4, 0, 87, 303, 52)
    assert readings[ARC] == nvidia.Reading(None, None, None, 190, 47)
    assert readings[IGPU] == nvidia.Reading()


def test_intel_power_comes_from_its_energy_counter(mixed):
    began = time.monotonic()
    mixed.read(mixed.cards(), [])
    time.sleep(0.05)
    sysfs.put(mixed.sysfs.folder(ARC), {"hwmon/hwmon5/energy1_input": 5_000_000})
    assert 5 / (time.monotonic() - began) / 2 < mixed.read(mixed.cards(), [])[ARC].watts <= 100


def test_which_process_holds_what(mixed):
    root = mixed.sysfs.root
    old = f"drm-driver:\tamdgpu\ndrm-pdev:\t{RX580}\ndrm-client-id:\t7\ndrm-memory-vram:\t2097152 KiB\n"
    for number in (5, 6):  # one client, opened twice
        sysfs.client(root, 40, number, 131, old + "drm-memory-gtt: \t4096 KiB")
    sysfs.client(root, 40, 7, 130, f"drm-pdev:\t{ARC}\ndrm-client-id:\t2\ndrm-resident-vram0:\t3072 MiB")
    sysfs.client(root, 41, 5, 128, f"drm-pdev:\t{XTX}\ndrm-client-id:\t9\ndrm-resident-vram:\t4096")
    sysfs.client(root, 41, 6, 129, f"drm-pdev:\t{IGPU}\ndrm-client-id:\t3\ndrm-resident-system0:\t1024 MiB")
    sysfs.put(root, {"sys/class/kfd/kfd/proc/41/vram_1001": 9 * GIB})
    readings = mixed.read(mixed.cards(), [40, 41, 42])
    assert [reading.by_process for reading in readings.values()] == [
        {41: GIB},
        {40: 2 * GIB},
        {40: 3 * GIB},
        {41: 9 * GIB},
    ]


@pytest.mark.parametrize(("state", "seen"), [("active", True), ("suspended", False)])
def test_the_check_for_hangs_reads_no_fdinfo_of_a_sleeping_card(mixed, state, seen):
    root = mixed.sysfs.root
    sysfs.client(root, 40, 7, 130, f"drm-pdev:\t{ARC}\ndrm-cycles-ccs:\t77")
    sysfs.put(root, {"proc/40/stat": "40 (llama-server) S" + " 0" * 20, "proc/40/io": "read_bytes: 0"})
    sysfs.put(root, {"sys/class/drm/renderD130/device/power/runtime_status": state})
    counters = host.activity(40, root).counters
    assert counters and (b"drm-cycles-ccs:\t77" in counters) == seen


def test_a_card_is_neither_woken_nor_kept_awake(mixed, monkeypatch):
    asked = []
    real = Sysfs.sensors
    monkeypatch.setattr(Sysfs, "sensors", lambda self, card: asked.append(card.address) or real(self, card))
    sysfs.put(mixed.sysfs.folder(RX580), {"power/runtime_status": "suspended", "power/control": "auto"})
    sysfs.put(mixed.sysfs.folder(XTX), {"power/control": "auto"})
    for _ in range(3):
        readings = mixed.read(mixed.cards(), [])
    assert readings[RX580] == nvidia.Reading(GIB // 4, asleep=True)
    assert [asked.count(address) for address in (RX580, XTX, ARC)] == [0, 1, 3]


def test_a_sleeping_nvidia_card_is_not_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "cards", lambda addresses: [card for card in NVIDIAS if card.address in addresses])
    sysfs.pci(tmp_path, "0000:01:00.0", "0x10de", "0x2203", "nvidia", files={"power/runtime_status": "suspended"})
    machine = Machine(Sysfs(tmp_path))
    assert [(card.uuid, card.fault) for card in machine.cards()] == [("", "")]
    assert machine.read(machine.cards(), [])["0000:01:00.0"].asleep
    assert machine.cards(wake=True) == machine.cards() == NVIDIAS[:1]


@pytest.mark.parametrize(("vram", "gtt", "shared"), [(GIB, 110 * GIB, True), (96 * GIB, 16 * GIB, False)])
def test_an_apu_has_the_larger_of_its_two_memories(tmp_path, vram, gtt, shared):
    sysfs.amd(tmp_path, "0000:c5:00.0", "0x1586", 128, 1, vram, gtt=gtt, apu=True)
    machine = Machine(Sysfs(tmp_path))
    (card,) = find([0], machine.cards())
    assert (card.integrated, card.shared, card.total) == (True, shared, max(vram, gtt))
    reading = machine.read([card], [])[card.id]
    assert (reading.used, reading.watts) == (GIB // 2 if shared else GIB // 4, 41)


def test_rocm_says_how_much_of_an_apu_it_can_use(tmp_path):
    sysfs.amd(tmp_path, "0000:c5:00.0", "0x15bf", 128, 1, GIB // 2, gtt=16 * GIB, apu=True)
    listing = "  ROCm0: AMD Radeon 780M (512 MiB, 400 MiB free)"
    assert [offer.card.total for offer in offers(Machine(Sysfs(tmp_path)), listing)] == [GIB // 2]


def test_an_mi300a_has_only_the_hosts_memory(tmp_path):
    folder = sysfs.amd(tmp_path, "0000:01:00.0", "0x74a0", 128, 1, 0, gtt=500 * GIB)
    for path in folder.glob("mem_info_vram_*"):
        path.unlink()
    ((card, _, _),) = offers(Machine(Sysfs(tmp_path)), "  ROCm0: AMD Instinct MI300A (128000 MiB, 127000 MiB free)")
    assert (card.shared, card.total) == (True, 125 * GIB)


def test_a_card_with_no_driver_keeps_its_index_until_it_comes(tmp_path):
    sysfs.pci(tmp_path, RX580, "0x1002", "0x67df", None)
    sysfs.amd(tmp_path, XTX, "0x744c", 128, 1, 24 * GIB)
    machine = Machine(Sysfs(tmp_path))
    assert find([1], machine.cards())[0].address == XTX
    with pytest.raises(CardMissing, match="has no working driver; install or load amdgpu"):
        find([0], machine.cards())
    sysfs.amd(tmp_path, RX580, "0x67df", 129, 2, 8 * GIB)
    assert find([0], machine.cards())[0].total == 8 * GIB


ROCM = """Available devices:
  ROCm0: AMD Radeon RX 7900 XTX (24560 MiB, 24500 MiB free)
  ROCm1: Radeon RX 580 Series (8192 MiB, 8100 MiB free)
  BLAS: OpenBLAS (0 MiB, 0 MiB free)
"""
VULKAN = """Available devices:
  Vulkan0: Intel(R) Graphics (RPL-S) (48000 MiB, 48000 MiB free)
  Vulkan1: AMD Radeon RX 7900 XTX (RADV NAVI31) (24560 MiB, 24000 MiB free)
  Vulkan2: Intel(R) Arc(tm) B580 Graphics (BMG G21) (12216 MiB, 12000 MiB free)
  Vulkan3: AMD Radeon RX 580 Series (RADV POLARIS10) (8192 MiB, 8000 MiB free)
"""


def test_devices_are_matched_to_cards(mixed):
    assert [offer.card.address for offer in offers(mixed, VULKAN)] == [IGPU, XTX, ARC, RX580]
    assert offers(mixed, VULKAN)[2].card.total == 12216 << 20
    assert [offer.device for offer in offers(mixed, ROCM + VULKAN)] == ["ROCm0", "ROCm1", "Vulkan0", "Vulkan2"]


def test_a_rocm_pin_counts_only_the_cards_that_the_model_can_open(mixed):
    xtx, rx580 = offers(mixed, ROCM)
    alone = pin([rx580], mixed.cards(), lambda card: False, {})
    assert (alone.devices, alone.names) == (["/dev/kfd", "/dev/dri/renderD131"], ["ROCm0"])
    assert alone.env == {"ROCR_VISIBLE_DEVICES": "0", "GGML_VK_VISIBLE_DEVICES": ""}
    assert pin([rx580], mixed.cards(), lambda card: True, {}).env["ROCR_VISIBLE_DEVICES"] == "1"
    both = pin([rx580, xtx], mixed.cards(), lambda card: False, {})
    assert (both.env["ROCR_VISIBLE_DEVICES"], both.names) == ("1,GPU-0000000000000abc", ["ROCm0", "ROCm1"])


def test_vulkan_sycl_and_mixed_pins_keep_the_order(mixed):
    igpu, xtx, arc, _ = offers(mixed, VULKAN)
    cuda = Offer(NVIDIAS[0], "CUDA", "CUDA0")
    pinned = pin([xtx, cuda, arc], mixed.cards(), lambda card: False, {xtx.card.id: 1, ARC: 0})
    assert pinned.names == ["Vulkan0", "CUDA0", "Vulkan1"]
    assert (pinned.env["GGML_VK_VISIBLE_DEVICES"], pinned.env["CUDA_VISIBLE_DEVICES"]) == ("1,0", "GPU-aa11")
    assert {"/dev/dri/renderD128", "/dev/dri/renderD130", "/dev/nvidia2"} < set(pinned.devices)
    assert "/dev/kfd" not in pinned.devices
    sycl = pin([igpu._replace(backend="SYCL"), arc._replace(backend="SYCL")], mixed.cards(), lambda card: False, {})
    assert (sycl.env["ONEAPI_DEVICE_SELECTOR"], sycl.names) == ("level_zero:0,1", ["SYCL0", "SYCL1"])
    alone = pin([arc._replace(backend="SYCL")], mixed.cards(), lambda card: True, {})
    assert alone.env["ONEAPI_DEVICE_SELECTOR"] == "level_zero:1"


@given(st.permutations(range(3)), st.integers(1, 3), st.sampled_from(["index", "uuid", "address"]))
def test_a_cuda_pin_keeps_the_order_written(order, count, by):
    chosen = [NVIDIAS[index] for index in order[:count]]
    found = find([NVIDIAS.index(card) if by == "index" else getattr(card, by) for card in chosen], NVIDIAS[::-1])
    pinned = pin([Offer(card, "CUDA", "") for card in found], NVIDIAS, lambda card: False, {})
    assert pinned.env["CUDA_VISIBLE_DEVICES"].split(",") == [card.uuid for card in chosen]
    assert [node for node in pinned.devices if node[-1].isdigit()] == [f"/dev/nvidia{card.minor}" for card in chosen]


def test_names_and_prefixes_must_be_unique():
    assert find(["rtx 3090", "P40", "00000000:01:00.0"], NVIDIAS) == [NVIDIAS[1], NVIDIAS[2], NVIDIAS[0]]
    for wanted, said in [(["GeForce"], "more than one"), (["GPU-aa"], "more than one"), ([2, "P40"], "twice")]:
        with pytest.raises(Invalid, match=said):
            find(wanted, NVIDIAS)
