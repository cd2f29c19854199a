"""Eight clients play the shipped duel, while others reload, stall or vanish beside them.

python tests/measure/eight_players.py [MINUTES]
"""

import asyncio
import json
import random
import secrets
import subprocess
import sys
import tempfile
import time

import aiohttp
import numpy as np
import psutil

MINUTES = int(sys.argv[1]) if sys.argv[1:] else 10


async def join(client, key=None):
    """Takes up the key's newest game, or starts one."""
    socket = await client.ws_connect("/socket")
    hello = await socket.receive_json()
    await socket.send_json({"type": "join", "key": key or secrets.token_hex(16)})
    while not (text := await socket.receive_str()):
        pass
    start = {"type": "start", "entities": hello["leads"], "seed": 1, "opponents": ["Ogre"]}
    kept = [{"type": "take_up", "game": each["name"]} for each in json.loads(text)["games"]]
    await socket.send_json([*kept, start][0])
    return socket, hello


async def play(client, seed):
    (socket, hello), rng, times = await join(client), random.Random(seed), []
    async for message in socket:
        if isinstance(message.data, bytes):
            about = json.loads(message.data.partition(b"\n")[0])
            times.append(time.monotonic())
            await socket.send_json({"type": "seen"})
            if rng.random() < 0.5:
                phrase = rng.choice(hello["vocabulary"]["Player"])
                await socket.send_json({"type": "order", "entity": "Player", "phrase": phrase})
            if times[-1] - times[0] > 60 * MINUTES:
                break
    gaps = 1000 * np.diff(times[1:])
    print(
        f"client {seed}: {4000 / gaps.mean():.2f} fps, {about['dropped']} dropped; gaps "
        f"p99 {np.percentile(gaps, 99):.0f} ms, longest {gaps.max():.0f} ms"
    )


async def reload(client):
    """One more client plays, and comes back to its game every five seconds."""
    key, steps, end = secrets.token_hex(16), [0], time.monotonic() + 60 * MINUTES
    while (began := time.monotonic()) < end:
        socket, _ = await join(client, key)
        async for message in socket:
            if isinstance(message.data, bytes):
                steps.append(json.loads(message.data.partition(b"\n")[0])["step"])
                await socket.send_json({"type": "seen"})
            if time.monotonic() > began + 5:
                break
        await socket.close()
    print(f"reloading: reached step {steps[-1]}, and went back {sum(np.diff(steps) < 0)} times")


async def disturb(client, server):
    """Each minute, one more client stalls and another vanishes."""
    for minute in range(MINUTES):
        _stalled, vanished = [(await join(client))[0] for _ in range(2)]
        await asyncio.sleep(2)
        vanished._response.connection.transport.abort()
        await asyncio.sleep(57)
        print(f"minute {minute + 1}: {server.memory_info().rss / 1e6:.0f} MB", flush=True)


async def main(address, server):
    async with aiohttp.ClientSession(address) as client:
        others = disturb(client, server), reload(client)
        await asyncio.gather(*others, *(play(client, seed) for seed in range(8)))


# With so many hit points no fight ends, and every step still pays for counting them.
line = [sys.executable, "-m", "incantation_jax.play", "--model", "duel", "--port", "0"]
line += ["--players", "12", "--hit-points", "1000"]
with (
    tempfile.TemporaryDirectory() as games,
    psutil.Popen([*line, "--games", games], stdout=subprocess.PIPE, text=True) as process,
):
    try:
        asyncio.run(main(process.stdout.readline().split()[1], process))
    finally:
        process.terminate()
