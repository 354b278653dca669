"""Compiling for an H100 without one, and counting the work in the compiled program.

These are counts, not timings: the bytes are each kernel's operands and results, with no caches.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
}
_BOOKKEEPING = {"after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "partition-id"}
_COLLECTIVES = ("all-", "async-", "collective-", "reduce-scatter")


def h100_mesh(devices: int) -> jax.sharding.Mesh:
    """A mesh of described devices, which can be compiled for but run nothing."""
    card = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info {major: 9 minor: 10} '
        f"gpu_device_info {{cuda_compute_capability {{major: 9}} {card}}}"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{devices}")
    return jax.sharding.Mesh(np.array(topology.devices), ("rows",))


class Instruction(NamedTuple):
    name: str
    result_bytes: int
    opcode: str
    operands: set[str]
    attributes: str


def _parse(line: str) -> Instruction:
    match = re.match(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\(([^)]*)\)(.*)", line)
    assert match, line
    name, result, opcode, operands, attributes = match.groups()
    size = 0
    for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", result):
        bits = re.search(r"\d+", dtype)
        size += math.prod(map(int, re.findall(r"\d+", shape))) * (int(bits[0]) // 8 if bits else 1)
    return Instruction(name, size, opcode, set(re.findall(r"%([\w.-]+)", operands)), attributes)


def _computations(text: str) -> dict[str, list[Instruction]]:
    blocks = re.findall(r"^(ENTRY )?%(\S+) \(.*\{\n((?: .*\n)*)\}", text, re.MULTILINE)
    return {"entry" if entry else name: list(map(_parse, body.splitlines())) for entry, name, body in blocks}


Work = collections.Counter[str]
Choice = Callable[..., Work]


def _work(computations: dict[str, list[Instruction]], name: str, choose: Choice) -> Work:
    sizes = {instruction.name: instruction.result_bytes for instruction in computations[name]}
    work = Work()
    for _, result_bytes, opcode, operands, attributes in computations[name]:
        called = re.findall(r"%([\w.-]+)", attributes.partition("metadata=")[0])
        called = [callee for callee in called if callee in computations]
        if opcode == "conditional":
            work += choose((_work(computations, callee, choose) for callee in called), key=lambda w: w["bytes"])
            work["branches"] += 1
        elif opcode in ("call", "while"):
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', attributes)
            body = _work(computations, called[-1], choose)
            work += Work({key: amount * (int(trips[1]) if trips else 1) for key, amount in body.items()})
        elif opcode != "tuple" and opcode not in _BOOKKEEPING and not opcode.endswith("-done"):
            work["kernels"] += 1
            work["collectives"] += opcode.startswith(_COLLECTIVES)
            work["bytes"] += result_bytes + sum(sizes[operand] for operand in operands)
    return work


@dataclasses.dataclass(frozen=True)
class Program:
    text: str
    temporary_bytes: int

    def work(self, choose: Choice = max) -> Work:
        """Kernels, bytes, collectives and branches. `choose` picks each conditional's branch by its bytes."""
        return _work(_computations(self.text), "entry", choose)


def compile_program(fn: Callable[..., Any], *shapes: Any, donate: Iterable[int] = ()) -> Program:
    """Traces and compiles `fn` from cold caches, for the devices that `shapes` are placed on."""
    jax.clear_caches()
    compiled = jax.jit(fn, donate_argnums=tuple(donate)).lower(*shapes).compile()
    return Program(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes)
