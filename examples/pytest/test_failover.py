"""A port fails under a program, and under a library in the test's own process."""

from pyverbs.device import Context

PORT_DOWN = 1
PORT_ERR_EVENT = 10


def test_a_program_fails_when_its_port_does(uhca, device, start):
    program = "ib_write_bw --rdma_cm --run_infinitely --size 64 --qp-timeout 12"
    start(program)
    uhca(f"wait listener {device}")
    client = start(f"{program} 127.0.0.1")
    uhca(f"wait traffic {device} --packets 1000")
    uhca(f"link set {device}/1 down")
    assert "Completion with error" in client.communicate(timeout=30)[1]


def test_a_library_hears_of_the_port(uhca, device):
    with Context(name=device) as context:
        uhca(f"link set {device}/1 down")
        event = context.get_async_event()
        event.ack()
        assert (event.event_type, context.query_port(1).state) == (
            PORT_ERR_EVENT,
            PORT_DOWN,
        )
