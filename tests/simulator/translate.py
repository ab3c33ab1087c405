"""Turns a PTX kernel into a C function for one thread. Registers become variables that hold bits."""

import functools
import re

from simulator.instructions import ARITHMETIC, EFFECTS, READS

_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):|(?P<statement>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+) )?(?P<opcode>\S+) ?(?P<operands>.*)")
_OPERAND = re.compile(r"\{.*?\}|\[.*?\]|[^, ]+")
_NAME = re.compile(r"(?<!\w)[%$a-zA-Z_][\w$.]*")
_SPECIAL = re.compile(r"%(n?(tid|ctaid|clusterid)\.[xyz]|cluster_n?ctarank|laneid)")


class KernelFault(Exception):
    pass


def _rename(match):
    name = match[0]
    if _SPECIAL.fullmatch(name):
        return f"self->{name[1:]}"
    if parameter := re.fullmatch(r"param_(\d+)", name):
        return f"(u64)parameters[{parameter[1]}]"
    return "self->shared_base" if name.startswith("__dynamic_shmem") else f"ptx_{name.replace('%', '$')}"


def _expression(text):
    return _NAME.sub(_rename, re.sub(r"\b0f(?=[0-9A-F]{8})", "0x", text))


class Operand:
    """Formats as a C value of the instruction's type, or of the type in the format spec."""

    def __init__(self, text, kind):
        self.is_address, self.code, self.kind = text.startswith("["), _expression(re.sub(r"[][{}]", "", text)), kind

    def __format__(self, spec):
        kind = spec or self.kind
        if self.is_address or kind == "label":
            return self.code
        if kind.endswith("[]"):
            return f"(({kind}){{{self.code}}})"
        return f"FLOAT({self.code})" if kind == "f32" else f"(({kind}){self.code})"


@functools.cache
def _look_up(opcode, operand_count):
    """The table, template and fields of an instruction, if it is known."""
    for table in (ARITHMETIC, READS, EFFECTS):
        for pattern, templates in table.items():
            template = templates.get(operand_count) if isinstance(templates, dict) else templates
            if template is not None and (match := re.fullmatch(pattern, opcode)):
                return table, template, match.groupdict()
    return None


def _unpack(targets, array):
    """`targets` is such as `a`, `{a, b}` or `_|p`."""
    names = enumerate(re.findall(r"[^{},| ]+", targets))
    moves = " ".join(f"{_expression(name)} = items[{i}];" for i, name in names if name != "_")
    return f"__auto_type items = {array}; {moves}"


def _move_vector(width, count, target, source):
    """`mov` also packs and unpacks, low part first."""
    whole, part = f"u{width}", f"u{width // count}"
    given, wanted = (part, whole) if source.startswith("{") else (whole, part)
    return _unpack(target, f"({wanted} *){Operand(source, f'{given}[]')}")


def _instruction(statement, line):
    guard, opcode, operands = _INSTRUCTION.fullmatch(statement).groups()
    operands, suffix = _OPERAND.findall(operands), opcode.rpartition(".")[2]
    count = next((text.count(",") + 1 for text in operands if text.startswith("{")), 1)
    if opcode.startswith("mov.b") and count > 1:
        code = _move_vector(int(suffix[1:]), count, *operands)
    elif found := _look_up(opcode, len(operands)):
        table, template, fields = found
        kind = suffix if re.fullmatch(r"[usb]\d+|f32|pred", suffix) else "u32"
        code = template.format(*(Operand(text, kind) for text in operands), **fields, type=kind, count=count)
        if table is ARITHMETIC:
            code = f"{_expression(operands[0])} = {code};"
        else:
            code = _unpack(operands[0], code) if table is READS else f"{code};"
            code = f'self->at = "PTX line {line}: {statement[:120]}"; {code}'
    else:
        raise KernelFault(f"unknown instruction at PTX line {line}: {statement}")
    return f"if ({_expression(guard)}) {{ {code} }}" if guard else f"{{ {code} }}"


def _declaration(statement):
    _, kind, names = statement.split(" ", 2)
    if numbered := re.fullmatch(r"(.+)<(\d+)>", names):
        names = ", ".join(f"{numbered[1]}{i}" for i in range(int(numbered[2])))
    return f"{'pred' if kind == '.pred' else 'u' + kind[2:]} {_expression(names)};"


def translate(ptx):
    (entry,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = re.sub(r"//.*", "", ptx).replace(f"{entry}_param", "param")
    code, scopes = ['#include "machine.h"', "void kernel(void **parameters)"], []
    position = ptx.index("{", ptx.index(".entry"))
    line = ptx.count("\n", 0, position) + 1
    while token := _TOKEN.match(ptx, position):
        position, line = token.end(), line + token[0].count("\n")
        statement = " ".join((token["statement"] or "").split())
        if token["brace"] == "{":
            scopes.append(len(code))
            code.append("{")
        elif token["brace"]:
            scopes.pop()
            code.append("}")
        elif token["label"]:  # each copy of an inline block has its own
            code[scopes[-1]] += f" __label__ {_expression(token['label'])};"
            code.append(f"{_expression(token['label'])}:;")
        elif statement.startswith(".reg "):
            code.append(_declaration(statement))
        elif not statement.startswith(".pragma"):
            code.append(_instruction(statement, line))
    return "\n".join(code)
