"""Starts a server with four models, opens its dashboard, and sends it every kind of traffic."""

import argparse
import asyncio
import signal
import socket
import subprocess
import sys
import webbrowser
from contextlib import suppress
from pathlib import Path

import aiohttp

from examples.everything.traffic import Traffic, client

CONFIG = Path(__file__).with_name("headway.toml")


async def is_healthy(session, url):
    with suppress(aiohttp.ClientError):
        async with session.get(f"{url}/health") as response:
            return response.ok
    return False


async def show(server, url, seconds):
    async with client() as session:
        while not await is_healthy(session, url):
            if server.poll() is not None:
                sys.exit(server.returncode)
            await asyncio.sleep(0.5)
        traffic = Traffic(session, url)
        rates = await traffic.rates()
        print(f"\nWatch {url}/dashboard for {seconds} s. Live requests a second:", flush=True)
        print(", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()), flush=True)
        webbrowser.open(f"{url}/dashboard")
        used = await traffic.run_watched(rates, seconds)
        print(f"\n{traffic.report()}\n{used}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    try:  # if the port is taken, the traffic would go to another program
        socket.create_server(("127.0.0.1", given.port)).close()
    except OSError as error:
        sys.exit(f"Port {given.port}: {error.strerror}. Choose another with --port.")
    command = [sys.executable, "-m", "headway", "serve", "--config", CONFIG]
    with subprocess.Popen([*command, "--port", str(given.port)]) as server:
        try:
            asyncio.run(show(server, f"http://127.0.0.1:{given.port}", given.seconds))
        except KeyboardInterrupt:
            pass  # the server received the Ctrl-C too
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
