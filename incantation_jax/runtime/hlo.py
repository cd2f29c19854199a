"""Reads a program that XLA has optimised: what it launches, sends and needlessly moves."""

import collections
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_LARGE = 2**20  # Bytes.
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_LAYOUT = re.compile(r"\{.*?\}|/\*.*?\*/")
# These only name, view or wait for a buffer.
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
}
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_PRODUCTS = ("product", "fp8_product")
# The first of these that an instruction's attributes hold says what it is.
_KINDS = {
    "matmul$f8": "fp8_product",
    "__cublas": "product",
    "gemm": "product",
    "__cudnn$fmha": "attention",
    "tpu_custom_call": "attention",
    "__cudnn": "convolution",
}


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str
    op_name: str = ""  # The JAX operation that it came from, with its name scopes.

    @property
    def bytes(self) -> int:
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\w*\[([\d,]*)\]", self.shape)
        return sum(
            int(bits or 8) * math.prod(int(n) for n in sizes.split(",") if n) // 8
            for bits, sizes in arrays
        )

    def called(self, *roles: str) -> list[str]:
        found = re.findall(rf"\b(?:{'|'.join(roles)})=(\{{[^}}]*\}}|[^,]*)", self.attributes)
        return re.findall(r"[\w.-]+", " ".join(found))


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                body = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif self.computations and (found := _INSTRUCTION.match(line)):
                name, shape, opcode, operands, attributes = found.groups("")
                # Metadata holds the source's own names, which say nothing about the kernel.
                op_name = "".join(re.findall('op_name="(.*?)"', attributes)[:1])
                attributes = re.sub(r"metadata=\{.*?\}", "", attributes)
                body[name] = Instruction(
                    name, shape, opcode, re.findall(r"%([\w.-]+)", operands), attributes, op_name
                )
        self.named = {k: v for body in self.computations.values() for k, v in body.items()}

    def launches(self, computation: str = "", times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Each kernel with how often it runs. Both arms of a conditional are counted."""
        for each in self.computations[computation or self.entry].values():
            if each.opcode in ("while", "call", "conditional", "async-start"):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
                arms = "true_computation", "false_computation", "branch_computations"
                for inner in each.called("body", "to_apply", "calls", *arms):
                    yield from self.launches(inner, times * int(trips[1] if trips else 1))
            elif each.opcode not in _FREE and not each.opcode.endswith("-done"):
                yield each, times

    def inside(self, launch: Instruction) -> list[Instruction]:
        """The work of a fusion, or else the instruction itself."""
        if launch.opcode != "fusion":
            return [] if launch.opcode in _FREE else [launch]
        fused = self.computations[launch.called("calls")[0]].values()
        return [part for each in fused for part in self.inside(each)]

    def kind(self, launch: Instruction) -> str:
        if (opcode := launch.opcode.removesuffix("-start")) in _COLLECTIVES:
            return opcode
        if launch.opcode == "custom-call":
            return next((k for mark, k in _KINDS.items() if mark in launch.attributes), "other")
        work = {each.opcode for each in self.inside(launch)} - {"broadcast", "reshape"}
        for opcode, kind in (("dot", "product"), ("convolution",) * 2, ("reduce", "reduction")):
            if opcode in work:
                return kind
        if work and work <= {"copy", "copy-start", "transpose", "slice", "concatenate", "pad"}:
            return "pad" if "pad" in work else "copy"
        return "elementwise" if launch.opcode == "fusion" else "other"

    def _maker(self, name: str) -> Instruction:
        each = self.named[name]
        viewed = each.opcode in ("bitcast", "get-tuple-element")
        return self._maker(each.operands[0]) if viewed else each

    def is_padded(self, product: Instruction) -> bool:
        """Whether a kernel pads an operand of `product`, whatever else that kernel does."""
        return any(
            part.opcode == "pad" and part.bytes >= _LARGE
            for operand in product.operands
            for part in self.inside(self._maker(operand))
        )


def describe(compiled: Any) -> dict[str, Any]:
    """The facts of one `jax.stages.Compiled`, for one chip."""
    program, analysis = Program(compiled.as_text()), compiled.memory_analysis()
    kinds, moves, padded = collections.Counter[str](), collections.Counter[str](), 0
    collectives: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for launch, times in program.launches():
        kinds[kind := program.kind(launch)] += times
        if kind in _COLLECTIVES:
            sent = sum(program.named[name].bytes for name in launch.operands)
            collectives[kind].update(count=times, bytes=times * sent)
        elif kind in ("copy", "pad") and launch.bytes >= _LARGE:
            moves[f"{kind} {_LAYOUT.sub('', launch.shape)}"] += times
        elif kind in _PRODUCTS:
            padded += times * program.is_padded(launch)
    return {
        "launches": kinds.total(),
        "launches_by_kind": dict(kinds.most_common()),
        "bytes": {
            "arguments": analysis.argument_size_in_bytes,
            "updated_in_place": analysis.alias_size_in_bytes,
            "outputs": analysis.output_size_in_bytes,
            "temporaries": analysis.temp_size_in_bytes,
        },
        "collectives": {kind: dict(counts) for kind, counts in collectives.items()},
        "large_copies_and_pads": dict(moves.most_common()),
        "pads_before_products": padded,
        "loops": sum(each.opcode == "while" for each in program.named.values()),
    }
