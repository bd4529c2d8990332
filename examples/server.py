"""An HTTP server that embeds texts of any length. A second run starts without a capture."""

import argparse
import json
import random
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers as hf

import autolayout

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="one layer instead of six")
options = parser.parse_args()

# The shape of MiniLM, with random weights, and with bytes for tokens so that nothing is downloaded.
sizes = {"hidden_size": 384, "intermediate_size": 1536, "vocab_size": 256}
plain = hf.BertModel(hf.BertConfig(num_hidden_layers=1 if options.small else 6, **sizes)).eval()
model = autolayout.dispatch(plain)


@torch.inference_mode()
def embed(model, text):
    return model(torch.tensor([list(text[:512])])).last_hidden_state[0].mean(0)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        answer = embed(model, self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer.tolist()).encode())

    def log_message(self, *_):
        pass


start = time.perf_counter()
embed(model, b"The first call tunes, or loads what an earlier process has saved.")
print(f"ready after {time.perf_counter() - start:.1f} s")
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()

client, waits = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
for length in random.Random(0).sample(range(8, 200), 50):
    text, start = random.randbytes(length), time.perf_counter()
    with client.open(f"http://127.0.0.1:{server.server_port}", text) as response:
        answer = torch.tensor(json.load(response))
    waits.append(1e3 * (time.perf_counter() - start))
    torch.testing.assert_close(answer, embed(plain, text), rtol=1e-4, atol=1e-4)
print(f"50 lengths: {sorted(waits)[25]:.1f} ms in the median, {max(waits):.0f} ms at most")
