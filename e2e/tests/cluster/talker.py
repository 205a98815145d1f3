"""A pod that streams bytes to and from $PEER on port 7000, and reports on port 8000.

/count is the number of bytes received, and /dial says whether $PEER answers a new connection.
"""

import http.server
import os
import socket
import threading
import time

ip, peer, count = os.environ["POD_IP"], os.environ.get("PEER"), 0


def spawn(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def send(link):
    while True:
        link.send(b"x")
        time.sleep(0.02)


def talk(link):
    global count
    spawn(send, link)
    while data := link.recv(999):
        count += len(data)


def accept(server):
    while True:
        spawn(talk, server.accept()[0])


def dial():
    try:
        socket.create_connection((peer, 8000), 1).close()
    except OSError as error:
        return type(error).__name__
    return "answered"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        answer = dial() if self.path == "/dial" else str(count)
        self.send_response(404 if self.path == "/missing" else 200)
        self.end_headers()
        self.wfile.write(answer.encode())


spawn(accept, socket.create_server((ip, 7000)))
if peer:
    spawn(talk, socket.create_connection((peer, 7000)))
# Bound by hand, because HTTPServer would look its own address up in DNS.
reports = http.server.ThreadingHTTPServer((ip, 8000), Handler, bind_and_activate=False)
reports.socket = socket.create_server((ip, 8000))
print("up")
reports.serve_forever()
