"""Where a daemon listens."""

import os

SYSTEM_RUNTIME = "/run/llamad"
# A worker proves its address filter by failing to reach this.
NEVER_ALLOWED = "127.255.255.254"
SOCKET = "llamad.sock"
# In a folder that only root can enter; each model's sandbox has it bound in.
HOOK_SOCKET = "private/hooks/hooks.sock"
# Likewise for root and the gateway.
LEASE_SOCKET = "gateway/leases.sock"


def user_state() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "llamad")


def user_runtime() -> str:
    folder = os.environ.get("XDG_RUNTIME_DIR")
    # After su, the variable may still name another user's folder.
    return os.path.join(folder, "llamad") if folder and os.access(folder, os.W_OK) else f"{user_state()}/run"


def candidates() -> list[str]:
    """Return the sockets to try, in order. A user's own `llamad run` comes before the system's daemon."""
    folders = [user_runtime(), f"{user_state()}/run", SYSTEM_RUNTIME]
    return [os.path.join(folder, SOCKET) for folder in dict.fromkeys(folders)]
