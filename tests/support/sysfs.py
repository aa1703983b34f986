"""Trees like /sys, /proc and /dev on machines with AMD and Intel cards, laid out as the kernel's documentation says."""

from pathlib import Path

GIB = 1 << 30


def put(root, files):
    for name, text in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def pci(root, address, vendor, device, driver, render=None, files=None, kind="0x030000"):
    folder = root / "sys/bus/pci/devices" / address
    put(folder, {"class": kind, "vendor": vendor, "device": device, "revision": "0xc8"})
    put(folder, {"power/runtime_status": "active", "power/control": "on"} | (files or {}))
    if driver:
        (folder / "driver").symlink_to(f"../../drivers/{driver}")
    if render:
        (folder / f"drm/renderD{render}").mkdir(parents=True)
        put(root, {f"dev/dri/renderD{render}": ""})
    return folder


def amd(root, address, device, render, node, vram, *, gtt=16 * GIB, unique=0, memory=(384, 1249, 110000), apu=False):
    hwmon = {"power1_cap": 303_000_000, "temp1_input": 52_000, "temp2_input": 61_000, "in0_label": "vddgfx"}
    hwmon |= {"power1_input": 41_000_000, "in1_label": "vddnb"} if apu else {"power1_average": 87_000_000}
    files = {"mem_info_vram_total": vram, "mem_info_vram_used": GIB // 4, "gpu_busy_percent": 0}
    files |= {"mem_info_gtt_total": gtt, "mem_info_gtt_used": GIB // 2}
    folder = pci(root, address, "0x1002", device, "amdgpu", render, files)
    put(folder / "hwmon/hwmon3", hwmon)
    width, clock, version = memory
    properties = f"simd_count 192\ngfx_target_version {version}\ndrm_render_minor {render}\nunique_id {unique}"
    topology = {"0/properties": "cpu_cores_count 16\nsimd_count 0\ndrm_render_minor 0", f"{node}/gpu_id": 1000 + node}
    topology |= {
        f"{node}/properties": properties,
        f"{node}/mem_banks/0/properties": f"width {width}\nmem_clk_max {clock}",
    }
    put(root / "sys/class/kfd/kfd/topology/nodes", topology)
    put(root, {"dev/kfd": ""})
    return folder


def names(root):
    rows = ["1.0.0", "744C,\tC8,\tAMD Radeon RX 7900 XTX", "744C,\tCC,\tAMD Radeon RX 7900 XT"]
    put(root, {"usr/share/libdrm/amdgpu.ids": "\n".join([*rows, "67DF,\tC8,\tRadeon RX 580 Series"])})


def udev_name(root, address, name):
    put(root, {f"run/udev/data/+pci:{address}": f"I:1\nE:ID_MODEL_FROM_DATABASE={name}\nE:ID_PATH=pci-{address}"})


def client(root, pid, number, render, info):
    (root / f"proc/{pid}/fd").mkdir(parents=True, exist_ok=True)
    (root / f"proc/{pid}/fd/{number}").symlink_to(f"/dev/dri/renderD{render}")
    put(root, {f"proc/{pid}/fdinfo/{number}": f"pos:\t0\nflags:\t02100002\n{info}"})
