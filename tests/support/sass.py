"""Inspects the SASS (machine code) of a compiled kernel."""

import re
import subprocess
import tempfile

import triton

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(?:@!?U?P\w+\s+)?(\S+) *(.*?) *;", re.MULTILINE)


def get_resource_usage(binary):
    """Return cuobjdump's counts by name, such as REG, and STACK for bytes of spilled registers."""
    report = _run_cuobjdump(binary, "-res-usage")
    return {name: int(count) for name, count in re.findall(r"([A-Z]+):(\d+)", report)}


def find_wgmma_hazards(binary):
    """Return the loop instructions that write a register which a pending `wgmma` still reads."""
    # Two iterations, because the write may come in the one after the `wgmma`.
    return [write for loop in _list_inner_loops(binary) for write in _find_early_writes(loop * 2)]


def has_spill_in_inner_loop(binary):
    loops = _list_inner_loops(binary)
    return any(opcode.startswith(("LDL", "STL")) for loop in loops for opcode, _ in loop)


def _list_inner_loops(binary):
    """Return the (opcode, operands) pairs of each innermost loop."""
    listing = _INSTRUCTION.findall(_run_cuobjdump(binary, "-sass"))
    assert listing, binary.name
    index_by_address = {int(address, 16): index for index, (address, *_) in enumerate(listing)}
    instructions = [(opcode, operands.split(", ")) for _, opcode, operands in listing]
    loops, previous_end = [], -1
    for end, (opcode, operands) in enumerate(instructions):
        if opcode.startswith("BRA") and (start := index_by_address[int(operands[-1], 16)]) < end:
            if start > previous_end:
                loops.append(instructions[start:end])
            previous_end = end
    return loops


def _find_early_writes(instructions):
    # The registers that each committed group of `wgmma`s reads; the last group is uncommitted.
    groups = [set()]
    for opcode, operands in instructions:
        if "GMMA" in opcode:
            groups[-1] |= _expand_registers(operands[1], 4)
            if "gsb0" in operands:
                groups.append(set())
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            del groups[: -int(operands[-1], 16) - 1]
        elif not opcode.startswith(("ST", "LDGSTS")):
            destination = operands[
                re.fullmatch(r"P\w+", operands[0]) is not None and len(operands) > 1
            ]
            is_quad = re.search(r"\.128|LDSM.*\.4", opcode)
            count = 4 if is_quad else 2 if re.search(r"\.64|WIDE|CS2R|LDSM.*\.2", opcode) else 1
            if _expand_registers(destination, count) & set().union(*groups):
                yield f"{opcode} {', '.join(operands)}"


def _expand_registers(operand, count):
    match = re.match(r"R(\d+)\b", operand)
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()


def _run_cuobjdump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
