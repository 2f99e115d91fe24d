ADDRESSES: dict[str, int]

class Thrown(Exception):
    def __new__(cls) -> Thrown: ...
