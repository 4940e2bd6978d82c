"""A server that speaks OpenAI's chat completions, and judges by a rule."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-judge-0123456789"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == "/v1/chat/completions" and self.headers["Authorization"] == f"Bearer {KEY}"
        prompt = request["messages"][-1]["content"]
        is_first = prompt not in self.server.prompts
        self.server.prompts.append(prompt)
        text = "I cannot say." if "mute" in prompt else "EXPLANATION: fair\nSCORE: 0.75"
        status, body = 200, {"choices": [{"message": {"role": "assistant", "content": text}}]}
        if "refuse" in prompt or ("busy" in prompt and is_first):
            status, body = 400 if "refuse" in prompt else 429, {"error": {"message": f"not with {KEY}"}}
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Judge(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.prompts = []
        self.env = {"OPENAI_BASE_URL": f"http://127.0.0.1:{self.server_port}/v1", "OPENAI_API_KEY": KEY}
        threading.Thread(target=self.serve_forever, daemon=True).start()
