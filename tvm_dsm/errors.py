"""Every error that a user can cause."""


class Error(Exception):
    """The base of all errors that tvm_dsm raises."""


class TargetError(Error, ValueError):
    """The target is unknown, or cannot do what was asked of it."""


class OptionError(Error, ValueError):
    """An argument of `tune`, `build` or a workload has no meaning."""


class ExpressionError(Error, ValueError):
    """Index notation is malformed, or does not fit its operands."""


class ScheduleError(Error, ValueError):
    """A primitive was misapplied, or a schedule describes no kernel."""


class ResourceError(ScheduleError):
    """A plan needs more registers, shared memory or CTAs than the device has."""


class PatternError(ScheduleError):
    """A function is not of the form that a lowering takes."""


class BuildError(Error, RuntimeError):
    """Code could not be generated, compiled or linked."""


class TuningError(Error, RuntimeError):
    """No candidate could be built and verified."""


class CacheMissError(Error, LookupError):
    """`cache="only"` found no record."""


class FormatError(Error, ValueError):
    """A stored file is missing, damaged, or written by a later release."""


class ArgumentError(Error, ValueError):
    """A kernel was called with the wrong arrays."""


class DeviceError(Error, RuntimeError):
    """The GPU is missing, is not the one that the kernel was built for, or has failed."""


class RankError(Error, RuntimeError):
    """Another rank is late, has died, or was given other sizes."""
