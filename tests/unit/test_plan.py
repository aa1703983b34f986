import itertools

from hypothesis import given
from hypothesis import strategies as st

from llamad.launch.claims import Claim, settle
from llamad.launch.mounts import FilePath, plan_mounts
from llamad.llamacpp.endpoint import Endpoint

claims = st.builds(
    Claim,
    st.builds(Endpoint, st.sampled_from(["127.0.0.1", "127.0.0.2", "0.0.0.0"]), st.sampled_from([None, 1, 2, 3])),
    st.lists(st.sampled_from("xyza"), max_size=2, unique=True),
)
folders = st.dictionaries(st.sampled_from("abcde"), claims)


def collide(one, other):
    hosts = {one.endpoint.host, other.endpoint.host}
    same_port = one.endpoint.port and one.endpoint.port == other.endpoint.port
    return bool(set(one.names) & set(other.names) or (same_port and (len(hosts) == 1 or "0.0.0.0" in hosts)))


@given(folders, folders)
def test_no_two_models_end_up_with_one_port_or_name(first, wanted):
    held = {name: claim for name, claim in first.items() if name not in settle(first, {})}
    refused = settle(wanted, held)
    result = held | {name: claim for name, claim in wanted.items() if name not in refused}
    assert not any(collide(*pair) for pair in itertools.combinations(result.values(), 2))


def test_the_holder_keeps_its_port_and_two_models_can_trade():
    one, two = (Claim(Endpoint("127.0.0.1", port), []) for port in (1, 2))
    assert list(settle({"new": one, "old": one}, {"old": one})) == ["new"]
    assert settle({"a": two, "b": one}, {"a": one, "b": two}) == {}


def test_mounts():
    open_file = FilePath("/srv/m.gguf")
    link_into_home = FilePath("/home/a/m", (("/srv/link", "/srv/link"),), ("/home/a",))
    link_out_of_home = FilePath("/srv/m.gguf", (("/home/a/models", "/home/a/models/m.gguf"),), ("/home/a",))
    closed = FilePath("/data/a/b/m", (), ("/data/a", "/data/a/b"))
    masks, binds = plan_mounts([open_file, link_into_home, link_out_of_home, closed], [])
    assert masks == ["/data/a"]
    assert [bind[:2] for bind in binds] == [
        ("/data/a/b/m", "/data/a/b/m"),
        ("/home/a/m", "/home/a/m"),
        ("/srv/m.gguf", "/home/a/models/m.gguf"),
    ]
