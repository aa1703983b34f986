"""Prints each Vulkan device in the loader's own order, as its PCI address or "-", then its name.

A program for a model's sandbox. GGML_VK_VISIBLE_DEVICES takes these indexes, and llama.cpp prints neither them nor
the addresses.
"""

import ctypes
import struct

_APPLICATION_INFO, _INSTANCE_CREATE_INFO = 0, 1
_PROPERTIES_2, _PCI_BUS_INFO = 1000059001, 1000212000
_VERSION_1_2 = 1 << 22 | 2 << 12  # what llama.cpp asks for


def _structure(layout: str, *fields: int) -> ctypes.Array[ctypes.c_char]:
    """Return a C structure with these leading fields, padded with zeros to cover the largest one used here."""
    return ctypes.create_string_buffer(struct.pack(layout, *fields), 4096)


def main() -> None:
    vulkan = ctypes.CDLL("libvulkan.so.1")
    application = _structure("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VERSION_1_2)
    request = _structure("IPIP", _INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application))
    instance, count, devices = ctypes.c_void_p(), ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0:
        return
    for device in devices[: count.value]:
        # A driver with no address to give leaves these numbers as they are.
        bus = _structure("IP4I", _PCI_BUS_INFO, 0, 0, 0, 0, 0)
        properties = _structure("IP", _PROPERTIES_2, ctypes.addressof(bus))
        vulkan.vkGetPhysicalDeviceProperties2(ctypes.c_void_p(device), properties)
        place = struct.unpack_from("IP4I", bus)[2:]
        name = struct.unpack_from("IP5I256s", properties)[-1].partition(b"\0")[0]
        print("{:04x}:{:02x}:{:02x}.{:x}".format(*place) if any(place) else "-", name.decode(errors="replace"))


if __name__ == "__main__":
    main()
