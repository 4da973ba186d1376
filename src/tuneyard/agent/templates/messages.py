"""What an agent and a template say to each other."""

from msgspec import msgpack

from tuneyard.trial.messages import Message
from tuneyard.trial.program import Program

AttemptId = tuple[int, int]
"""A trial's number and the attempt's."""


class SetProgram(Message, frozen=True):
    program: Program


class Preload(Message, frozen=True):
    modules: list[str]


class Fork(Message, frozen=True):
    """Comes with the trial's end of its socket."""

    attempt: AttemptId


class Kill(Message, frozen=True):
    attempt: AttemptId


class Forked(Message, frozen=True):
    attempt: AttemptId
    pid: int


class Reaped(Message, frozen=True):
    """The attempt's process and all of its descendants are gone."""

    attempt: AttemptId
    code: int


class UnsafeImport(Message, frozen=True):
    """An import left threads, processes or CUDA behind. This template forks no more."""

    module: str


ToTemplate = SetProgram | Preload | Fork | Kill
FromTemplate = Forked | Reaped | UnsafeImport

to_template: "msgpack.Decoder[ToTemplate]" = msgpack.Decoder(ToTemplate)
from_template: "msgpack.Decoder[FromTemplate]" = msgpack.Decoder(FromTemplate)
