import copy
import json
import random
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from hybrid_moe.cli import main
from hybrid_moe.server import service
from tests.cli.test_commands import start
from tests.server.conftest import WEATHER, Clients, Local

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"model": "any", "messages": HI, "logit_bias": {"256": -100}}


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        (CHAT, b"{", 400, "not valid JSON"),
        (CHAT, b"[" * 99999, 400, "not valid JSON"),
        (CHAT, [], 400, "JSON object"),
        (CHAT, b" " * (17 << 20), 413, "16 MiB"),
        (CHAT, {}, 400, "messages: Field required"),
        (CHAT, {"messages": [{"role": "robot"}]}, 400, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content.0.type"),
        (CHAT, {"messages": HI, "temperature": float("nan")}, 400, "temperature"),
        (CHAT, {"messages": HI, "n": 65}, 400, "n: "),
        (CHAT, {"messages": HI, "max_tokens": -1}, 400, "max_tokens"),
        (CHAT, {"messages": HI, "logit_bias": {"260": 1}}, 400, "logit_bias"),
        (CHAT, {"messages": HI, "tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, {"messages": HI, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template_kwargs"),
        (CHAT, {"messages": HI, "response_format": json.loads('{"a":' * 70 + "1" + "}" * 70)}, 400, "64 levels"),
        (CHAT, {"messages": HI, "response_format": {"type": "json_schema", "schema": {"type": "x"}}}, 400, "schema"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 600}]}, 400, "too long: 620 tokens > 512"),
        (TEXT, {"prompt": "a" * (2 << 20)}, 400, "too long"),
        (TEXT, {"prompt": ""}, 400, "prompt: The prompt is empty"),
        (TEXT, {"prompt": [1, 260]}, 400, "no token 260"),
        (TEXT, {"prompt": ["a"] * 9, "n": 8}, 400, "64 at most"),
        (TEXT, {"prompt": "a" * 500, "n": 64, "echo": True, "logprobs": 20}, 400, "echo: "),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, 400, "previous_response_id"),
        ("/v1/embeddings", {}, 404, "/v1/chat/completions"),
        (CHAT, None, 405, "POST"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused_by_name(local, path, body, status, named):
    found, text = local.send(path, body)
    assert found == status and named in json.loads(text)["error"]["message"]


def test_a_damaged_request_is_answered_or_refused_and_never_fails(local):
    call = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    form = {"type": "json_schema", "schema": {"type": "object", "properties": {"a": {"type": "string"}}}}
    shared = {
        "temperature": 1,
        "seed": 1,
        "top_k": 5,
        "top_p": 1,
        "min_p": 0,
        "stream": False,
        "chat_template_kwargs": {"a": 1},
    }
    bodies = {
        CHAT: {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}], "tools": [{"function": WEATHER}],
               "tool_choice": "auto", "stop": ["a"], "n": 1, "logprobs": True, "response_format": form},
        TEXT: {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1, "logit_bias": {"1": 1}},
        "/v1/messages": {"messages": [*HI, {"role": "assistant", "content": [use]}], "system": "S",
                         "tools": [{"name": "a", "input_schema": {}}], "tool_choice": {"type": "any"}},
        "/v1/responses": {"input": [*HI, {"type": "function_call", "arguments": "{"}], "text": {"format": form},
                          "tools": [{"type": "function", **WEATHER}], "reasoning": {"effort": "low"}},
    }  # fmt: skip
    short = {"max_tokens": 2, "max_output_tokens": 2}
    odd = [None, True, -1, 0, 2**70, 1e308, "", "\ud83d", "\0", "system", [], [[]], {}, {"": None}, [None], "{}"]
    assert [local.send(path, body | shared | short)[0] for path, body in bodies.items()] == [200] * 4
    rng, statuses = random.Random(0), []
    for path, body in [*bodies.items()] * 100:
        holder = damaged = copy.deepcopy(body | shared)
        key = rng.choice([*body, *body, *shared])
        while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.75:
            holder = holder[key]
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = rng.choice(odd)
        statuses.append(local.send(path, damaged | short)[0])
        assert statuses[-1] in (200, 400), (path, damaged)
    assert {*statuses} == {200, 400}


@pytest.fixture
def small(talker, monkeypatch):
    """One answer at a time, and a gate that holds each step back."""
    server, gate = Local(talker[0], max_batch=1), threading.Semaphore(0)
    step = server.session.scheduler.step
    server.session.scheduler.step, server.gate = lambda: (gate.acquire(), step()), gate
    monkeypatch.setattr(service, "MAX_OPEN", 2)
    yield server
    gate.release(10_000)
    server.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_within_a_step(small, stream):
    scheduler, body = small.session.scheduler, json.dumps(ENDLESS | {"stream": stream})
    with socket.create_connection(("127.0.0.1", int(small.url.rpartition(":")[2]))) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        small.gate.release()
        until(lambda: any(request.made for request in list(scheduler.running)))
        (request,) = scheduler.running
    until(lambda: request.cancelled)
    small.gate.release()
    until(lambda: not scheduler.running)
    assert request.made == 1 and scheduler.pages.available == 8


def test_a_full_queue_refuses_at_once(small):
    with small.openai.chat.completions.create(**ENDLESS, n=2, stream=True), pytest.raises(openai.RateLimitError):
        small.openai.chat.completions.create(**ENDLESS)


def test_a_dead_worker_fails_open_requests_and_health(small):
    stream = small.openai.chat.completions.create(**ENDLESS, stream=True)
    small.session.runner.step = None
    small.gate.release(9)
    with pytest.raises(openai.APIError, match="The model has stopped"):
        list(stream)
    assert small.send("/health")[0] == small.send(CHAT, ENDLESS)[0] == 503


def test_a_real_process_serves_both_clients_at_once_and_drains(talker):
    exact = "--device", "cpu", "--moe-backend", "torch"
    with start("serve", talker[0], "--port", 0, "--api-key", "secret", "--max-context", 256, *exact) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"at (http://127.0.0.1:\d+)", line)))
            clients, stranger = Clients(url, "secret"), Clients(url, "wrong")
            with pytest.raises(openai.AuthenticationError):
                stranger.openai.models.list()
            with pytest.raises(anthropic.AuthenticationError):
                stranger.anthropic.messages.create(model="any", messages=HI, max_tokens=1)
            assert stranger.send("/health")[0] == 200

            def ask(number):
                fields = {"model": "any", "messages": prompts[number], "max_tokens": 30}
                if number % 2:
                    return clients.anthropic.messages.create(**fields).content[0].text
                return clients.openai.chat.completions.create(**fields).choices[0].message.content

            prompts = [[{"role": "user", "content": f"{number} " * 15}] for number in range(8)]
            with ThreadPoolExecutor(8) as threads:
                together = list(threads.map(ask, range(8)))
            assert together == [ask(number) for number in range(8)] and len(set(together)) > 1

            stream = clients.openai.chat.completions.create(**ENDLESS, stream=True)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_a_taken_port_is_named_before_the_load(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "absent", "--port", str(taken.getsockname()[1])]) == 1
    assert "Use another --host or --port" in capsys.readouterr().err
