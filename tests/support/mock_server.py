"""An OpenAI-compatible server on the loopback address, whose streams a test writes."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "[DONE]"


def piece(text, finish_reason=None):
    return {"choices": [{"text": text, "finish_reason": finish_reason}]}


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def usage(prompt_tokens, completion_tokens):
    return {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}}


def whole_answer(body):
    """For the tiny tokenizer, which has a token for each byte and a BOS."""
    count = body["max_tokens"]
    return [*[piece("a")] * (count - 1), piece("z", "length"), usage(len(body["prompt"].encode()) + 1, count), DONE]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _head(self, status):
        self.send_response(status)
        self.end_headers()

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self._head(401)
        replies = {"/v1/models": {"data": [self.server.model]}, "/version": {"version": "1.2.3"}}
        self._head(200)
        self.wfile.write(json.dumps(replies[self.path]).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        events = self.server.answer(body)
        if isinstance(events, tuple):
            self._head(events[0])
            return self.wfile.write(json.dumps({"error": {"message": events[1]}}).encode())
        self._head(200)
        for event in events:
            if isinstance(event, float):
                time.sleep(event)
            else:
                self.wfile.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\r\n\r\n".encode())


@contextlib.contextmanager
def mock_server(answer=whole_answer, key=None):
    """`answer(body)` gives a status and a message, or a list of events and of seconds to pause for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.key, server.bodies = answer, key, []
        server.model = {"id": "served", "owned_by": "vllm"}
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
