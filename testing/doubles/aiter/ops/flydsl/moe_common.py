import enum


class GateMode(enum.Enum):
    SEPARATED = "separated"
    INTERLEAVE = "interleave"
