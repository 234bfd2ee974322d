"""What the emulator raises."""


class Fault(Exception):
    """A kernel did something that is not safe on hardware, or that the emulator cannot do."""


class UnknownInstruction(Fault):
    """An opcode, operand or modifier is not implemented."""


class MissingWait(Fault):
    """A register was used before a wait covered the load that writes it."""


class LdsRace(Fault):
    """Two accesses to one LDS byte, at least one a write, have no wait and barrier between them."""


class OutOfBounds(Fault):
    """An access fell outside the launch's tensors, or outside the workgroup's LDS."""


class UnfencedStore(Fault):
    """A wave released the workgroup's stores while some were still in flight."""


class UnequalHalves(Fault):
    """The two halves of a wave gave gfx11's matrix unit different copies of an operand."""
