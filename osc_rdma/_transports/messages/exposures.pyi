import enum

class Role(enum.IntEnum):
    WORDS = 0
    MEMORY = 1
    REGIONS = 2

def expose(role: Role, address: int, size: int, control: int) -> int: ...
def redirect_gate(key: int, gate_block: int) -> None: ...
def withdraw(key: int) -> None: ...
