"""Serving an exported repository with Triton on loopback, and calling it as fast as it answers.

The clients are spread over processes, and pass large inputs in shared memory, so that they are not
what limits the rate.
"""

import http.client
import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from multiprocessing import get_context
from multiprocessing.shared_memory import SharedMemory

TYPES = {"float32": "FP32", "int64": "INT64"}
PROCESSES, WARMUP, SECONDS = 4, 0.5, 1.0


def ask(connection, path, body=None):
    connection.request("POST" if body else "GET", f"/v2/{path}", body)
    response = connection.getresponse()
    text = response.read()
    if response.status != 200:
        raise OSError(text)
    return text


@contextmanager
def serving(repository, instances):
    config = repository / "model" / "config.pbtxt"
    config.write_text(config.read_text().replace("{ kind:", f"{{ count: {instances} kind:"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [os.environ["TRITONSERVER"], f"--model-repository={repository.absolute()}"]
    command += ["--http-address=127.0.0.1", f"--http-port={port}"]
    command += ["--allow-grpc=false", "--allow-metrics=false"]
    with repository.with_suffix(".log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        while True:
            assert server.poll() is None, "Triton did not start: see triton.log"
            with suppress(OSError):
                ask(http.client.HTTPConnection("127.0.0.1", port), "models/model/ready")
                break
            time.sleep(0.1)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def body_of(port, inputs, stack):
    tensors = []
    for name, array in inputs.items():
        tensor = {"name": name, "shape": array.shape, "datatype": TYPES[array.dtype.name]}
        if array.size < 1000:
            tensors.append(tensor | {"data": array.ravel().tolist()})
            continue
        memory = SharedMemory(create=True, size=array.nbytes)
        stack.callback(memory.unlink)
        memory.buf[: array.nbytes] = array.tobytes()
        region = json.dumps({"key": f"/{memory.name}", "offset": 0, "byte_size": array.nbytes})
        path = f"systemsharedmemory/region/{memory.name}/register"
        ask(http.client.HTTPConnection("127.0.0.1", port), path, region)
        place = {"shared_memory_region": memory.name, "shared_memory_byte_size": array.nbytes}
        tensors.append(tensor | {"parameters": place})
    return json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()


def _clients(port, shares, start):
    def client(bodies):
        connection, count = http.client.HTTPConnection("127.0.0.1", port), 0
        for body in cycle(bodies):
            ask(connection, "models/model/infer", body)
            if (now := time.time()) > start + SECONDS:
                return count
            count += now > start

    with ThreadPoolExecutor(len(shares)) as pool:
        return sum(pool.map(client, shares))


def rate(port, requests, clients):
    """Answers a second."""
    with ExitStack() as stack, ProcessPoolExecutor(PROCESSES, get_context("spawn")) as pool:
        bodies = [body_of(port, inputs, stack) for inputs in requests[:1024]]
        shares = [bodies[index::clients] for index in range(clients)]
        list(pool.map(time.sleep, [0.2] * PROCESSES))  # the processes have started
        start = time.time() + WARMUP
        parts = [pool.submit(_clients, port, shares[i::PROCESSES], start) for i in range(PROCESSES)]
        return sum(part.result() for part in parts) / SECONDS
