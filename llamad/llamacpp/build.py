"""One build of llama-server: its options, found under the names that any build gave them."""

from dataclasses import replace

from llamad.llamacpp.help import Option

# Each row is one option. Its first name is the one that llamad's own code uses.
_RENAMED = """
    temperature temp
    top-n-sigma top-nsigma
    typical-p typical
    webui ui
    webui-config ui-config
    webui-config-file ui-config-file
    webui-mcp-proxy ui-mcp-proxy
    ctx-checkpoints swa-checkpoints ctxcp
    cache-ram cram
    kv-offload kvo
    mmproj mm
    mmproj-url mmu
    no-mmproj-auto no-mmproj
    load-mode lm
    direct-io dio
    no-direct-io ndio
    reasoning rea
    n-gpu-layers gpu-layers ngl
    draft-max draft draft-n spec-draft-n-max
    draft-min draft-n-min spec-draft-n-min
    draft-p-min spec-draft-p-min
    model-draft spec-draft-model
    hf-repo-draft spec-draft-hf
    n-gpu-layers-draft spec-draft-ngl
    device-draft spec-draft-device
    threads-draft spec-draft-threads
    threads-batch-draft spec-draft-threads-batch
    cache-type-k-draft spec-draft-type-k
    cache-type-v-draft spec-draft-type-v
    override-tensor-draft spec-draft-override-tensor
    cpu-moe-draft spec-draft-cpu-moe
    n-cpu-moe-draft spec-draft-n-cpu-moe spec-draft-ncmoe
"""
_KEYS = {name: row.split()[0] for row in _RENAMED.splitlines() for name in row.split()}


def _meaning(name: str) -> tuple[str, bool]:
    name = _KEYS.get(name, name)
    if name.startswith("no-"):
        return _KEYS.get(name[3:], name[3:]), True
    return name, False


class Build:
    """The options of one build, by key. A key is a name that is the same in every build and has no `no-` in front."""

    def __init__(self, options: list[Option], *, reads_ini: bool) -> None:
        self.reads_ini = reads_ini
        self.options: dict[str, Option] = {}
        self.variables: dict[str, str] = {}  # environment variable -> key
        self._listed: dict[str, tuple[str, bool]] = {}
        # Those with a value first: --no-host is a switch of its own, not the negation of --host.
        for option in sorted(options, key=lambda option: option.arity == 0):
            self._add(option)

    def _add(self, option: Option) -> None:
        name = (option.on or option.off)[-1].lstrip("-")
        key = _KEYS.get(name, name) if option.on else _meaning(name)[0]
        twin = self.options.get(key)
        if twin and twin.arity and not option.on:
            key, option = name, replace(option, on=option.off, off=())
        elif twin:  # old builds list --slots and --no-slots apart
            option = replace(twin, on=twin.on or option.on, off=twin.off or option.off)
        self.options[key] = option
        for flag in option.on + option.off:
            self._listed[flag.lstrip("-")] = (key, flag in option.off)
        if option.env:
            self.variables[option.env] = key

    def __contains__(self, key: str) -> bool:
        return key in self.options

    def names(self) -> list[str]:
        return [*self._listed, *(name for name in _KEYS if _meaning(name)[0] in self)]

    def lookup(self, name: str) -> tuple[str, bool]:
        """Return the key that a name stands for, and whether the name negates it. The build may lack that key."""
        if name in self._listed:
            return self._listed[name]
        key, negated = _meaning(name)
        if key in self._listed:
            key, negated_again = self._listed[key]
            negated ^= negated_again
        return key, negated
