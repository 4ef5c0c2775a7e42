"""Two replicas on a real local Ray."""

import ipaddress
import pkgutil
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from support.serving import HELLO, Server, eventually

from draftline import LLM, DraftlineError
from draftline.server import replicas as module


def replicas(server, name="running_requests"):
    return {
        int(sample.labels["replica"].rpartition(":")[2]): sample.value
        for sample in server.samples(name)
    }


@pytest.mark.parametrize("name", [module._API_SERVER, module._ADD_PORT, module._ROUTER_LOOP])
def test_the_installed_ray_has_the_private_members_that_are_used(name):
    module._private(name, "the replicas need another way")


def test_a_private_member_that_has_gone_is_named(monkeypatch, caplog):
    for name in (module._API_SERVER, module._ADD_PORT, module._ROUTER_LOOP):
        owner, _, member = name.replace(":", ".").rpartition(".")
        monkeypatch.delattr(pkgutil.resolve_name(owner), member)
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray must not start"))
    with pytest.raises(DraftlineError, match=r"start_api_server.*metadata.*pip install"):
        module._connect(None)
    with pytest.raises(DraftlineError, match=r"add_port_to_grpc_server.*every interface"):
        module._keep_on_loopback()
    module._halt_the_router()
    assert "_asyncio_loop" in caplog.text


@pytest.mark.parametrize(
    ("device", "gpus", "count", "share"),
    [
        ("auto", 8, 4, 1),
        ("cuda", 2, 4, 0.5),
        ("auto", 2, 5, 1 / 3),
        ("auto", 0, 2, 0),
        ("cpu", 8, 2, 0),
    ],
)
def test_replicas_spread_over_the_gpus(device, gpus, count, share):
    assert module._gpu_share({"device": device, "backend": "auto"}, gpus, count) == share


@pytest.mark.simulation
def test_two_replicas(endless):
    expected = LLM(endless).chat(HELLO, max_tokens=20).text

    def answer(_=None):
        return server.chat(temperature=0, max_tokens=20).choices[0].message.content

    with Server(endless, "--replicas=2") as server:
        eventually(lambda: len(replicas(server)) == 2)
        family = psutil.Process(server.process.pid).children(recursive=True)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(answer, range(12))) == [expected] * 12
        chunks = server.chat(temperature=0, max_tokens=20, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        with pytest.raises(openai.BadRequestError, match="temperature"):
            server.chat(temperature=-1)
        assert server.metric("generated_tokens_total") == 13 * 20
        schema = {"type": "array", "uniqueItems": True}
        server.chat(max_tokens=1, extra_body={"guided_json": schema})
        eventually(lambda: re.search(r"replica \S+: .*except for: uniqueItems", server.log))

        for process in filter(psutil.Process.is_running, family):
            assert "dashboard/dashboard.py" not in " ".join(process.cmdline())
            for socket in process.net_connections():
                address = ipaddress.ip_address(socket.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process

        for prompt in ("a", "b" * 190_000):  # left in mid-stream, and during prefill
            with server.chat([{"role": "user", "content": prompt}], stream=True):
                eventually(lambda: sum(replicas(server).values()) == 1)
            eventually(lambda: sum(replicas(server).values()) == 0)

        stream = server.chat(stream=True)
        (busy,) = eventually(lambda: [pid for pid, count in replicas(server).items() if count])
        next(member for member in family if member.pid == busy).kill()
        with pytest.raises(openai.APIError, match="replica"):
            list(stream)
        assert [answer() for _ in range(6)] == [expected] * 6
        eventually(lambda: len(replicas(server).keys() - {busy}) == 2)
        family = psutil.Process(server.process.pid).children(recursive=True)
    assert server.process.returncode == 0
    assert "Traceback" not in server.log
    eventually(
        lambda: (
            not any(
                member.is_running() and member.status() != psutil.STATUS_ZOMBIE for member in family
            )
        )
    )
