"""Speech against piper-tts and its server; a prompt beside an audiobook; and live streams."""

import asyncio
import random
import sys
import time
from functools import partial
from statistics import median

import aiohttp
import numpy as np
from piper import PiperVoice

from benchmarks import servers
from benchmarks.load import compare, drive, spread
from benchmarks.workload import sentences
from headway.checkpoints.voice import read_voice

VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
LONG = (
    "When the last train had left the valley and the lamps along the platform had been put out "
    "one after another, the old station master walked slowly home through the falling snow, "
    "thinking of all the travellers whom he had seen depart and of the few who returned."
)
PROMPT = "Thanks for calling. How can I help?"
ROUNDS, CLIENTS, WAV_HEADER = 5, 8, 44
LIVE_S = 60


class SpeechTiming:
    """One answer, as a player that starts with the first sample would hear it."""

    def __init__(self):
        self.first_ms, self.seconds, self.underruns = None, 0, 0

    async def headway(self, client, text, tier="priority", kind="wav"):
        body = {"input": text, "response_format": kind, "service_tier": tier}
        return await self._listen(client.stream("/v1/audio/speech", body), 24_000)

    async def piper(self, client, text):
        return await self._listen(client.stream("/synthesize", {"text": text}), 22_050)

    async def _listen(self, request, rate):
        sent, size, dry_at = time.perf_counter(), -WAV_HEADER, None
        async with request as response:
            async for chunk in response.content.iter_any():
                now, size = time.perf_counter(), size + len(chunk)
                if size > 0:
                    self.first_ms = self.first_ms or 1000 * (now - sent)
                    self.underruns += dry_at is not None and now > dry_at
                    dry_at = max(dry_at or now, now) + size / 2 / rate - self.seconds
                    self.seconds = size / 2 / rate
        return self


async def alone(speak, text, count, client):
    return median([(await speak(SpeechTiming(), client, text)).first_ms for _ in range(count)])


async def crowd(speak, texts, client):
    """Returns audio seconds a second, and each request's time to its first audio."""
    waiting, heard, began = iter(texts), [], time.perf_counter()

    async def one():
        for text in waiting:
            heard.append(await speak(SpeechTiming(), client, text))

    await asyncio.gather(*(one() for _ in range(CLIENTS)))
    rate = sum(each.seconds for each in heard) / (time.perf_counter() - began)
    return rate, [each.first_ms for each in heard]


def library_first_ms(voice, text):
    began = time.perf_counter()
    next(iter(voice.synthesize(text)))
    return 1000 * (time.perf_counter() - began)


def library_rate(voice, texts):
    began = time.perf_counter()
    samples = sum(len(chunk.audio_float_array) for t in texts for chunk in voice.synthesize(t))
    return samples / voice.config.sample_rate / (time.perf_counter() - began)


def against_piper(ours, theirs, library):
    def first(server, speak):
        return lambda _: drive(server, partial(alone, speak, LONG, 5))

    def crowded(name, server, speak):
        def measure(seed):
            rate, firsts_ms = drive(server, partial(crowd, speak, sentences(64, seed=seed)))
            p95s[name, seed] = np.percentile(firsts_ms, 95)
            return rate

        return measure

    contenders = {
        "Headway": first(ours, SpeechTiming.headway),
        "Headway, mp3": first(ours, partial(SpeechTiming.headway, kind="mp3")),
        "piper-tts": lambda _: median(library_first_ms(library, LONG) for _ in range(5)),
        "Piper's server": first(theirs, SpeechTiming.piper),
    }
    compare(f"First audio of {len(LONG)} characters", "ms", contenders, ROUNDS, True)
    p95s, served = (
        {},
        {"Headway": (ours, SpeechTiming.headway), "Piper's server": (theirs, SpeechTiming.piper)},
    )
    contenders = {name: crowded(name, *each) for name, each in served.items()}
    contenders["piper-tts"] = lambda seed: library_rate(library, sentences(64, seed=seed))
    compare(f"Sentences for {CLIENTS} clients", "audio s/s", contenders, ROUNDS)
    contenders = {name: lambda seed, name=name: p95s[name, seed] for name in served}
    compare("Their first audio, p95", "ms", contenders, ROUNDS, True)


async def cancel(tasks):
    """Cancels the requests. Each must still be running, unless it was refused."""
    for task in tasks:
        task.cancel()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    refused = [e for e in ends if isinstance(e, aiohttp.ClientResponseError) and e.status == 429]
    assert all(isinstance(end, asyncio.CancelledError) or end in refused for end in ends), ends
    return len(refused)


async def beside_a_book(seed, client):
    async def prompts():
        firsts_ms = []
        for _ in range(30):
            await asyncio.sleep(rng.uniform(0.1, 0.4))
            firsts_ms.append((await SpeechTiming().headway(client, PROMPT)).first_ms)
        return firsts_ms

    rng, book = random.Random(seed), SpeechTiming()
    idle = await prompts()
    text = " ".join(sentences(1000, seed=seed))
    reading = asyncio.create_task(book.headway(client, text, "flex"))
    await asyncio.sleep(2)
    beside = await prompts()
    assert not await cancel([reading])
    return median(idle), median(beside), np.percentile(idle, 95), np.percentile(beside, 95)


async def machine_rate(seed, client):
    """Audio seconds a second with only bulk work, which uses the widest windows."""
    books, text = [SpeechTiming() for _ in range(4)], " ".join(sentences(1000, seed=seed))
    reading = [asyncio.create_task(book.headway(client, text, "flex")) for book in books]
    await asyncio.sleep(3)
    before, began = sum(book.seconds for book in books), time.perf_counter()
    await asyncio.sleep(20)
    rate = (sum(book.seconds for book in books) - before) / (time.perf_counter() - began)
    assert not await cancel(reading)
    return rate


async def live_streams(seed, client):
    """Starts twice as many streams as the machine can carry, within five seconds."""
    rate, heard, tasks = await machine_rate(seed, client), [], []
    for number in range(asking := round(2 * rate)):
        heard.append(SpeechTiming())
        text = " ".join(sentences(100, seed=1000 * seed + number))
        tasks.append(asyncio.create_task(heard[-1].headway(client, text)))
        await asyncio.sleep(5 / asking)
    held = [each for each in heard if each.first_ms]
    await asyncio.sleep(LIVE_S)
    await cancel(tasks)
    whole = sum(not each.underruns and each.seconds >= LIVE_S for each in held)
    return rate, whole, 100 * whole / rate, sum(each.underruns for each in heard)


def under_contention(server):
    rounds = [drive(server, partial(beside_a_book, seed)) for seed in range(ROUNDS)]
    idle, beside, idle_p95, beside_p95 = zip(*rounds, strict=True)
    print("\nA short prompt's first audio, idle and beside a bulk audiobook")
    for name, a, b in (("median", idle, beside), ("p95", idle_p95, beside_p95)):
        ratio = spread(np.divide(b, a), ".2f")
        print(f"  {name}: {spread(a, '.0f')} ms, then {spread(b, '.0f')} ms; ratio {ratio}")
    rounds = [drive(server, partial(live_streams, seed)) for seed in range(3)]
    rates, held, shares, underruns = zip(*rounds, strict=True)
    print(
        f"\nLive streams held for {LIVE_S} s with no underrun: {spread(held, '.0f')}\n"
        f"  of {spread(rates, '.1f')} audio s/s in bulk: {spread(shares, '.0f')}%\n"
        f"  underruns in all: {sum(underruns)}"
    )


def main():
    file = read_voice(VOICE).file
    with servers.headway(VOICE) as ours:
        if "--no-peers" not in sys.argv:
            with servers.piper(file) as theirs:
                against_piper(ours, theirs, PiperVoice.load(file))
        under_contention(ours)


if __name__ == "__main__":
    main()
