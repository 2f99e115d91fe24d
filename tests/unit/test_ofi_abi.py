"""What `abi.pxd` declares is what libfabric's headers do. Each declaration becomes an assertion for the C compiler."""

import re
from pathlib import Path

import pytest
from support.libfabric import compile_c

ABI = (Path(__file__).resolve().parents[2] / "osc_rdma/_transports/ofi/abi.pxd").read_text()
INCLUDES = ("fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_eq", "fi_errno", "fi_rma")
# libfabric allocates these, so only their beginnings need be declared.
MAY_END_EARLY = re.compile(r"fi_(info|(tx|ep|domain|fabric)_attr|ops\w*)|fid_\w+")
FUNCTION = re.compile(r"(?P<result>\w+) \(\*(?P<name>\w+)\)\((?P<parameters>.*)\) noexcept nogil")


def blocks(source):
    """The heading and the lines of each declaration."""
    source = re.sub(r"\s*#.*|^from .*", "", source, flags=re.MULTILINE)
    source = re.sub(r",\n\s+", ", ", source)
    for block in re.split(r"^cdef ", source, flags=re.MULTILINE)[1:]:
        heading, *lines = filter(None, map(str.strip, block.splitlines()))
        yield heading.removesuffix(":"), lines


def in_c(text, prefix=""):
    """A declaration, with the real structures or, by their prefix, ours."""
    text = re.sub(r"\(void \*\)(\[\d+\]) (\w+)", r"void *\2\1", text)
    return re.sub(r"\b(fi_\w+|fid\w*)(?= [*\w])", rf"struct {prefix}\1", text)


def require(condition, subject):
    return f'_Static_assert({condition}, "differs: {subject};");'


def check_constant(line):
    name, value = line.split(" = ")
    if name.endswith("_BIT"):
        return require(f"{name.removesuffix('_BIT')} == 1ULL << {value}", name)
    return require(f"{name} == {value}", name)


def check_structure(name, lines):
    real, ours = f"struct {name}", f"struct our_{name}"
    members = "".join(f"{in_c(line.removesuffix(' noexcept nogil'), 'our_')};" for line in lines)
    yield f"{ours} {{{members}}};"
    yield require(f"sizeof({ours}) {'<=' if MAY_END_EARLY.fullmatch(name) else '=='} sizeof({real})", name)
    for line in lines:
        function = FUNCTION.fullmatch(line)
        for field in [function["name"]] if function else re.findall(r"(\w+)(?:,|$)", line):
            subject, real_field = f"{name}.{field}", f"(({real} *)0)->{field}"
            yield require(f"offsetof({ours}, {field}) == offsetof({real}, {field})", subject)
            yield require(f"sizeof((({ours} *)0)->{field}) == sizeof({real_field})", subject)
        if function:  # a call compiles only with as many arguments, each a pointer or a number as it should be
            types = (re.sub(r"\w+$", "", in_c(each)) for each in function["parameters"].split(", "))
            arguments = ", ".join(f"({each})0" for each in types)
            yield require(f"sizeof({real_field}({arguments})) == sizeof({function['result']})", subject)


def differences(source):
    program = ["#include <stddef.h>", *(f"#include <rdma/{name}.h>" for name in INCLUDES)]
    for heading, lines in blocks(source):
        if heading == "enum":
            program += map(check_constant, lines)
        else:
            program += check_structure(heading.removeprefix("struct "), lines)
    strict = ("-Werror=int-conversion", "-Werror=incompatible-pointer-types")
    return compile_c("\n".join(program), "-fsyntax-only", *strict)


def test_every_size_offset_and_constant_is_that_of_the_headers():
    assert differences(ABI) == ""


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("FI_MR_ENDPOINT = 0x200", "FI_MR_ENDPOINT = 0x100", "differs: FI_MR_ENDPOINT;"),
        ("FI_CONTEXT2_BIT = 52", "FI_CONTEXT2_BIT = 53", "differs: FI_CONTEXT2_BIT;"),
        ("av_type, mr_mode", "mr_mode, av_type", "differs: fi_domain_attr.mr_mode;"),
        ("uint32_t addr_format", "uint64_t addr_format", "differs: fi_info.addr_format;"),
        ("    void *wait_set\n", "", "differs: fi_cq_attr;"),
        ("    void *writev\n", "", "differs: fi_ops_rma.writemsg;"),
        ("ssize_t (*read)", "int (*read)", "differs: fi_ops_cq.read;"),
        ("uint64_t offset, uint64_t key,", "uint64_t key,", "too few arguments"),
    ],
)
def test_a_wrong_declaration_is_found(right, wrong, complaint):
    assert ABI.count(right) == 1
    assert complaint in differences(ABI.replace(right, wrong))
