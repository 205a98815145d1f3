"""The HTTP servers of the issuer, the manager and the worker."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def serve(port, answer, certificates=None):
    """`answer` turns a request into a status and a text. A folder of certificates means HTTPS."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, text = answer(self)
            self.send_response(status)
            self.send_header("Content-Type", "application/json" if self.body else "text/plain")
            self.send_header("Content-Length", len(text.encode()))
            self.end_headers()
            self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("", port), Handler)
    if certificates:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(f"{certificates}/tls.crt", f"{certificates}/tls.key")
        # The handshake is left to the request's thread, so that a silent client holds up no other.
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    spawn(server.serve_forever)


def webhook(is_valid, refusal):
    """An `answer` that admits an object if its spec is valid."""

    def answer(request):
        if not request.path.startswith("/validate"):
            return 404, "404 page not found"
        review = json.loads(request.body)
        asked = review.pop("request")
        response = {"uid": asked["uid"], "allowed": bool(is_valid(asked["object"]["spec"]))}
        if not response["allowed"]:
            response["status"] = {"message": refusal}
        return 200, json.dumps(review | {"response": response})

    return answer
