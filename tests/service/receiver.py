"""An integration's two ways of hearing of events: a webhook on loopback, and NATS."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import nats


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, receiver = self.rfile.read(int(self.headers["Content-Length"])), self.server
        status, headers = receiver.replies.pop(0) if receiver.replies else (204, {})
        receiver.requests.append((self.path, dict(self.headers), body))
        if status == 204:
            receiver.events.append(json.loads(body))
        self.send_response(status)
        for name, value in {"Content-Length": "0", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.events, self.replies = f"http://127.0.0.1:{self.server_port}/hook", [], [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == f"luthier.{kind}"]

    def stream(self, cluster, subject="luthier.events."):
        """Every event that JetStream holds under the subject."""

        async def read():
            client = await nats.connect(cluster.running()["nats_url"])
            try:
                jetstream = client.jetstream()
                state = (await jetstream.stream_info("LUTHIER")).state
                messages = [await jetstream.get_msg("LUTHIER", number + 1) for number in range(state.last_seq)]
                return [json.loads(message.data) for message in messages if message.subject.startswith(subject)]
            except nats.js.errors.NotFoundError:
                return []
            finally:
                await client.close()

        return asyncio.run(read())
