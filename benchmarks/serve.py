"""`foveate serve` beside `foveate detect` on a folder, and then under many clients with bad uploads mixed in.

python benchmarks/serve.py VOC2007/JPEGImages

It starts its own server on loopback, checks every answer, and exits with 1 if a target is missed. It reads the
server's memory from /proc, so it needs Linux. The client is one thread on plain sockets, to leave the cores free.
"""

import argparse
import asyncio
import json
import random
import statistics
import struct
import subprocess
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

LEAST_RATIO = 0.8
MOST_GROWTH = 1.1
OTHER_THRESHOLDS = {"conf": "0.1", "iou": "0.3"}
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Case:
    """A request, and the status and detections that it must get. With no status, its client hangs up."""

    kind: str
    request: bytes
    status: int | None
    detections: object = None


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def post(body: bytes, query: str = "", headers: str = "", length: int | None = None) -> bytes:
    head = f"POST /detect{query} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {length or len(body)}\r\n\r\n"
    return head.encode() + body


def as_form(body: bytes) -> bytes:
    part = b'--EDGE\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--EDGE--\r\n' % body
    return post(part, headers="Content-Type: multipart/form-data; boundary=EDGE\r\n")


def grey_png(width: int, height: int, rows: int) -> bytes:
    """A file that states this size, and holds this many rows."""
    header, data = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), zlib.compress(bytes((width + 1) * rows))
    chunks = (b"IHDR" + header, b"IDAT" + data, b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def unusual_cases(picture: bytes) -> list[Case]:
    return [
        Case("empty", post(b""), 400),
        Case("wrong conf", post(picture, "?conf=7"), 400),
        Case("noise", post(b"?" + random.Random(0).randbytes(300_000)), 415),
        Case("HEIC", post(b"\0\0\0\x18ftypheic" + bytes(5000)), 415),
        Case("cut short", post(picture[: len(picture) // 2]), 422),
        Case("states 900 megapixels", post(grey_png(30_000, 30_000, 9)), 413),
        Case("states 2 GB", post(picture, length=2_000_000_000), 413),
        Case("12 megapixels", post(grey_png(4000, 3000, 3000)), 200),
        Case("other site", post(picture, headers="Origin: https://other.test\r\n"), 403),
        Case("left in the upload", post(picture)[:-999], None),
        Case("left in the queue", post(picture), None),
    ]


async def exchange(stream: Stream, case: Case, tally: Tally) -> bool:
    """Sends a request and checks its answer. Tells whether the connection can take another."""
    (reader, writer), start = stream, time.perf_counter()
    writer.write(case.request)
    if case.status is None:
        await asyncio.sleep(0.02)
        tally.counts[case.kind] += 1
        return False
    head = await reader.readuntil(b"\r\n\r\n")
    answer = json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))
    status = int(head[9:12])
    tally.counts[f"{case.kind}: {status}"] += 1
    if status == 200:
        tally.seconds.append(time.perf_counter() - start)
        is_right = case.status == 200 and case.detections in (None, answer["detections"])
    else:
        is_right = bool(answer["error"]) and (status == case.status or (status == 503 and b"retry-after" in head))
    if not is_right:
        tally.faults.append(f"{case.kind}: {status} {answer}"[:200])
    return b"connection: close" not in head


async def client(port: int, cases: Iterator[Case], tally: Tally) -> None:
    stream = None
    for case in cases:
        stream = stream or await asyncio.open_connection("127.0.0.1", port)
        try:
            is_open = await exchange(stream, case, tally)
        except (OSError, EOFError) as error:
            tally.faults.append(f"{case.kind}: {error!r}")
            is_open = False
        if not is_open:
            stream[1].close()
            stream = None
    if stream:
        stream[1].close()


def drive(port: int, cases: Iterator[Case], clients: int) -> Tally:
    async def together() -> None:
        await asyncio.gather(*(client(port, cases, tally) for _ in range(clients)))

    tally = Tally()
    asyncio.run(together())
    return tally


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def resident_megabytes(process: int) -> float:
    return int(Path(f"/proc/{process}/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def mixed(good: list[Case], unusual: list[Case], seconds: float, process: int, memory: list[float]) -> Iterator[Case]:
    """One case in five is unusual. Notes the server's memory five times a second."""
    chance, start = random.Random(0), time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        if len(memory) < elapsed * 5:
            memory.append(resident_megabytes(process))
        yield chance.choice(unusual if chance.random() < 0.2 else good)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of JPEG pictures")
    parser.add_argument("--foveate", default="target/release/foveate")
    parser.add_argument("--pictures", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3, help="timings of each, in turn")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300, help="the length of the mixed load")
    args, flags = parser.parse_known_args()  # Other flags, such as --model, go to both commands.
    paths = sorted(args.folder.glob("*.jpg"))[: args.pictures]

    def detect(pictures: list[Path], *more: str) -> list[object]:
        lines = subprocess.check_output([args.foveate, "detect", "--json", *flags, *more, *pictures]).splitlines()
        return [json.loads(line)["detections"] for line in lines]

    known = list(zip((path.read_bytes() for path in paths), detect(paths), strict=True))
    plain = [Case("picture", post(file), 200, found) for file, found in known]
    few = max(1, len(paths) // 10)
    query = "?" + "&".join(f"{key}={value}" for key, value in OTHER_THRESHOLDS.items())
    others = detect(paths[:few], *(f"--{key}={value}" for key, value in OTHER_THRESHOLDS.items()))
    varied = [Case("form", as_form(file), 200, found) for file, found in known[:few]]
    varied += [Case("thresholds", post(known[at][0], query), 200, found) for at, found in enumerate(others)]

    with subprocess.Popen([args.foveate, "serve", "--port", "0", *flags], stdout=subprocess.PIPE) as server:
        try:
            port = int(next(iter(server.stdout or [])).rsplit(b":", 1)[1])
            faults: list[str] = []
            ratios = []
            for _ in range(args.rounds):
                # A call on one picture is the command's start, which a server pays only once.
                command = (len(paths) - 1) / (timed(lambda: detect(paths)) - timed(lambda: detect(paths[:1])))
                served = len(paths) / timed(lambda: faults.extend(drive(port, iter(plain), args.clients).faults))
                ratios.append(served / command)
                print(f"pictures a second: detect {command:.1f}, serve {served:.1f}, ratio {ratios[-1]:.2f}")

            memory: list[float] = []
            cases = mixed(plain + varied, unusual_cases(known[0][0]), args.seconds, server.pid, memory)
            tally = drive(port, cases, args.clients)
        finally:
            server.terminate()

    print(f"{tally.counts.total()} requests from {args.clients} clients in {args.seconds:.0f} s:")
    print(*(f"  {kind:28} {count}" for kind, count in sorted(tally.counts.items())), sep="\n")
    waits = statistics.quantiles(tally.seconds, n=100)
    print(f"seconds to an answer: median {waits[49]:.2f}, 99th percentile {waits[98]:.2f}")
    fifths = [statistics.median(memory[len(memory) * at // 5 : len(memory) * (at + 1) // 5]) for at in range(5)]
    print("median MB in each fifth of the time:", *(f"{size:.0f}" for size in fifths), f"(peak {max(memory):.0f})")
    faults += tally.faults
    targets = {
        f"throughput is {statistics.median(ratios):.2f} of detect's": statistics.median(ratios) >= LEAST_RATIO,
        f"{len(faults)} wrong or missing answers {faults[:3]}": not faults,
        f"memory ends at {fifths[4] / fifths[1]:.2f} of its second fifth": fifths[4] <= MOST_GROWTH * fifths[1],
        f"the server exited with {server.returncode}": server.returncode == 0,
    }
    print(*(f"{'ok  ' if is_met else 'MISS'} {target}" for target, is_met in targets.items()), sep="\n")
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
