"""The messages between an agent and a template."""

from msgspec import msgpack

from tuneyard.trial.messages import Message
from tuneyard.trial.program import Program

AttemptId = tuple[int, int]
"""A trial's number and the attempt's number."""


class SetProgram(Message, frozen=True):
    """The first message to a template: the program whose trials it will fork."""

    program: Program


class Preload(Message, frozen=True):
    """Import these modules, so that later trials find them loaded."""

    modules: list[str]


class Fork(Message, frozen=True):
    """Start a process for an attempt. Its end of the socket to the agent comes with the message."""

    attempt: AttemptId
    variables: dict[str, str]
    """To be set in that process. If an import has read one, it is too late for that."""
    is_followed: bool = False
    """The template will import each library while this process does."""


class Forked(Message, frozen=True):
    """Sent by the new process itself, before it leaves the template's session or reads its socket.

    So the agent has heard of every attempt that has done either.
    """

    attempt: AttemptId
    pid: int


class Declined(Message, frozen=True):
    """The attempt needs another template, since this one's imports do not suit it or any fork."""

    attempt: AttemptId
    variables: dict[str, str] = {}
    """Those of the attempt's that the other template must have before it imports."""


class Reaped(Message, frozen=True):
    """The attempt's process and all of its descendants have exited."""

    attempt: AttemptId
    code: int


class Preloaded(Message, frozen=True):
    """The answer to `Preload`."""


class UnsafeImport(Message, frozen=True):
    """Importing this module left state that forks must not share, such as a thread or CUDA."""

    module: str


ToTemplate = SetProgram | Preload | Fork
FromTemplate = Forked | Declined | Reaped | Preloaded | UnsafeImport

to_template: "msgpack.Decoder[ToTemplate]" = msgpack.Decoder(ToTemplate)
from_template: "msgpack.Decoder[FromTemplate]" = msgpack.Decoder(FromTemplate)
