"""Every message of the protocol. Arrays travel behind a message as raw float32 frames."""

import enum
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

from pscluster.common.model.tensors import Floats, Model, TensorSpec
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.modes import check_names
from pscluster.common.protocol.view import Member, Natural, Stamp, View

COORDINATOR = "coordinator"
"""The address of whichever coordinator leads."""

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Outcome = Literal["finished", "failed", "interrupted"]


class Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


class InView(Message, frozen=True):
    """A message that belongs to one view. A member that is in another view drops it."""

    view: Natural


class Send(NamedTuple):
    """What a state machine asks its shell to do. The arrays are lent until they have been sent."""

    to: str
    message: Message
    arrays: Sequence[Floats] = ()


class Refused(Exception):
    """A message that no correct member sends. It is counted and has no other effect."""


# The data path, between workers and servers.


class Greet(Message, frozen=True):
    """The first message on a connection, which shows that the peer belongs to the job."""


Reach = tuple[Natural, Natural]
"""Where the exchange overlaps the steps, the least and the highest version that some workers propose."""


class Push(InView, frozen=True):
    """A worker's mean gradient. It has an array for each chunk, unless `weight` is 0 or memory is shared.

    In local mode it is the worker's change over a period. `Payloads.packer` says if it is packed.
    """

    step: Natural
    chunks: tuple[Natural, ...]
    weight: Amount
    hyper: Hyper
    absent: tuple[Natural, ...] = ()
    """Tensors that had no gradient; they hold zeros."""
    others: tuple[str, ...] = ()
    """The further workers whose gradients are in this mean."""
    reach: Reach | None = None


class Credit(InView, frozen=True):
    """Tells a worker that so many bytes of its pushes have arrived, so that it may send more."""

    size: Natural


class Pull(InView, frozen=True):
    """Asks for version `step` of some chunks. A worker sends it on entering a view."""

    step: Natural
    chunks: tuple[Natural, ...]


class Handout(msgspec.Struct, array_like=True, frozen=True):
    """A group's next work in async mode. There is no `batch` with the job's last version."""

    group: Natural
    batch: Natural | None
    upcoming: Natural | None = None
    """The batch that will most likely follow, to be read ahead."""


Form = Literal["whole", "packed", "unchanged"]
"""How a version travels: as its values, as a packed change to the worker's last one, or not at all.

Where the servers only average, what is packed is the mean itself.
"""


class Values(InView, frozen=True):
    """Version `step` of some chunks: an array for each, unless they are whole and memory is shared."""

    step: Natural
    chunks: tuple[Natural, ...]
    form: Form = "whole"
    handout: Handout | None = None
    furthest: Natural = 0
    """Where the exchange overlaps the steps, the highest version that a worker has proposed."""


class Forward(InView, frozen=True):
    """From a primary to a backup: the mean gradient of a chunk, unless all of it is absent.

    With `scales`, the packed pushes come in its place. A packed reply follows, if the workers get one.
    Where the servers only average, that reply comes alone.
    """

    step: Natural
    chunk: Natural
    hyper: Hyper
    absent: tuple[Natural, ...]
    factor: Amount = 1.0
    """What clipping multiplies the gradient by."""
    scales: tuple[Amount, ...] = ()
    pending: tuple[Natural, ...] = ()
    until: Natural = 0
    """The version that this leads to, if it is not simply the next."""


class Confirm(InView, frozen=True):
    """From a backup to its primary: it has applied the `Forward` of this step and chunk."""

    step: Natural
    chunk: Natural


class Norm(InView, frozen=True):
    """Between primaries: the sum of squares of the sender's part of the gradient."""

    step: Natural
    squares: Annotated[float, msgspec.Meta(ge=0)]


# Measuring the link between workers and servers.


class Ping(Message, frozen=True):
    """Asks a server for a `Pong`. In a probe it has that one's ticket, and may have an array of filler."""

    ticket: Natural


class Pong(Message, frozen=True):
    ticket: Natural


class Probe(Message, frozen=True):
    """Tells a worker to fill its links to these servers for a moment, and to answer with `Probed`."""

    ticket: Natural
    servers: tuple[Member, ...]


class Probed(Message, frozen=True):
    """So many bytes of filler, and of the steps' own pushes, reached the servers in so many seconds."""

    ticket: Natural
    filler: Natural
    pushed: Natural
    seconds: Amount
    round_trip: Amount


class Transfer(msgspec.Struct, array_like=True, frozen=True):
    """A worker's exchange of one version with the servers on other hosts."""

    view: Natural
    step: Natural
    bursts: Natural
    """How often it began to push when nothing was under way."""
    seconds: Amount
    """For how long some push had no reply."""
    silence: Amount
    """The longest part of that time in which nothing left or came."""
    round_trip: Amount


# Between the primaries and the first of them, which puts the groups' pushes in order in async mode.


class Offer(InView, frozen=True):
    """The sender has its whole part of a group's push, and that is finite."""

    group: Natural
    squares: Annotated[float, msgspec.Meta(ge=0)]


class Apply(InView, frozen=True):
    """Apply a group's push to version `step`, and give the result to the groups in `handouts`."""

    step: Natural
    group: Natural
    factor: Amount
    pending: tuple[Natural, ...]
    handouts: tuple[Handout, ...]


class Applied(InView, frozen=True):
    """Every copy of the sender's chunks has the version after `step`."""

    step: Natural


# Whole copies of a chunk: for a new owner, for a checkpoint, and from one.


class Fetch(InView, frozen=True):
    """Asks another server, or the coordinator, for a `Part`."""

    stamp: Stamp
    chunk: Natural


class Part(InView, frozen=True):
    """A chunk's weights, followed by its optimiser state. State that is left out is zero.

    Between servers with a codec, the published weights come last.
    """

    stamp: Stamp
    chunk: Natural
    counts: tuple[Natural, ...]
    pending: tuple[Natural, ...] = ()
    is_packed: bool = False
    """Whether the only array is a mean, in the view's codec."""


class Arm(InView, frozen=True):
    """Asks primaries, and a worker that has state, to send version `step`, now or when they reach it."""

    step: Natural
    with_state: bool
    at_once: bool = False
    """The view takes no step, so a worker must not wait for its turn."""


class Missed(InView, frozen=True):
    """Version `step` was gone when `Arm` came; the sender had `reached` a later one."""

    step: Natural
    reached: Natural


class Stored(InView, frozen=True):
    """The coordinator has dealt with one part, and has room for another."""


# Embedding tables. Their buckets count as chunks in a view change. Keys travel as raw bytes in a frame.


class Lookup(InView, frozen=True):
    """Asks a primary for the newest rows of so many keys of each table. It makes no row."""

    ticket: Natural
    counts: tuple[Natural, ...]


class Scan(InView, frozen=True):
    """Asks a primary for some of the keys and rows that a bucket has."""

    ticket: Natural
    bucket: Natural
    table: Natural
    start: Natural


class Rows(InView, frozen=True):
    """The answer to a `Lookup`; or to a `Scan`, with its `count` of records and where to go on."""

    ticket: Natural
    count: Natural = 0
    following: Natural | None = None


class PushRows(InView, frozen=True):
    """For each table, distinct keys and their mean gradient. One with no options had no gradient at all.

    The reply is `Values` for the first of the primary's buckets.
    """

    step: Natural
    weight: Amount
    counts: tuple[Natural, ...]
    options: Hyper


class ForwardRows(InView, frozen=True):
    """From a primary to a backup: the mean gradient of the rows that the backup holds."""

    step: Natural
    counts: tuple[Natural, ...]
    options: Hyper
    factor: Amount
    pending: tuple[Natural, ...]


class ConfirmRows(InView, frozen=True):
    """From a backup to its primary: it has applied the `ForwardRows` of this step."""

    step: Natural


class FetchRows(InView, frozen=True):
    """Asks for a `RowPart`. `start` is 0, or what the part before has given as `following`."""

    stamp: Stamp
    bucket: Natural
    table: Natural
    start: Natural


class RowPart(InView, frozen=True):
    """So many records for a new owner: keys, rows and the optimiser's state."""

    asked: FetchRows
    count: Natural
    following: Natural | None
    updates: tuple[Natural, ...]
    pending: tuple[Natural, ...]


class SaveRows(InView, frozen=True):
    """So many records for the coordinator, which answers `Stored`."""

    stamp: Stamp
    table: Natural
    count: Natural


class RowsSaved(InView, frozen=True):
    """The sender has sent all `count` records of these buckets."""

    stamp: Stamp
    chunks: tuple[Natural, ...]
    count: Natural
    updates: tuple[Natural, ...]


class Full(InView, frozen=True):
    """The sender's tables have outgrown their memory. It answers no more pushes."""

    reason: str


# A view change.


class Prepare(Message, frozen=True):
    """Tells a server to stop stepping and enter the next view. It answers with `Holding`."""

    next: View
    model: Model


class Holding(InView, frozen=True):
    """The versions that a server has, each with the chunks that it has of it."""

    versions: tuple[tuple[Stamp, tuple[Natural, ...]], ...]


class Restore(InView, frozen=True):
    """Go back to `stamp`. A chunk that is lacking and has no source will come from the seeding worker."""

    stamp: Stamp
    sources: dict[Natural, str]
    blank: bool = False
    """The workers have the whole version, and the servers only average, so they copy no chunk."""


class Seed(Message, frozen=True):
    """Asks one worker to send version 0 to every owner."""

    next: View


class Restored(InView, frozen=True):
    """The server has the version that `Restore` named, for all of its chunks."""


class Activate(Message, frozen=True):
    """Tells all members that steps go on in this view, from the version `stamp`."""

    next: View
    stamp: Stamp
    fetch: tuple[tuple[str, str], ...] = ()
    """The files that this worker must read before its first turn, each as its owner and its name."""
    keeps: bool = True
    """Whether the worker has its own part of the version, or gets there by finishing its last step."""
    serves: bool = False
    """Whether other workers will read this one's state."""
    frozen_unsaved: bool = False
    """Whether the coordinator is about to read the frozen tensors. No script may leave its loop meanwhile."""
    behind: tuple[str, ...] = ()
    """The workers that have yet to finish the step to that version. Nobody else needs that step's mean."""


class Broken(InView, frozen=True):
    """The sender's link to `peer` was lost or could not be made, so messages may be missing."""

    peer: str


class NonFinite(InView, frozen=True):
    """These workers' gradients were not finite, so the coordinator has the step skipped."""

    step: Natural
    workers: tuple[str, ...]


class CannotPool(InView, frozen=True):
    """The sender cannot sum on the GPU with the other workers of its host, so they must use its memory."""

    reason: str


# What lives on the workers: their state, and the frozen tensors. Both travel as the files of a checkpoint.


class AskState(Message, frozen=True):
    """Tells a worker to leave its view for the next, and to answer with `HoldsState`."""

    next: View


class HoldsState(InView, frozen=True):
    """The version on which the sender has last computed, and the one to which its push from there leads."""

    held: Stamp | None
    following: Stamp | None
    drifted: bool = False
    """The sender's copy has come to differ from the chief's, so it wants another."""
    lags: bool = False
    """The sender is far behind in the script, so it wants another's place there."""
    is_apart: bool = False
    """The sender has given up the agreed weights of overlapped steps, and `held` names its own."""
    initial: str = ""
    """The digest of the sender's weights, if they are still those with which its script began."""

    def leads_to(self, stamp: Stamp) -> bool:
        """Where the exchange overlaps the steps, `following` is only the highest version that may come."""
        if self.following is None or stamp.view != self.following.view:
            return False
        return stamp == self.following or bool(
            self.held and self.held.step < stamp.step < self.following.step
        )


class Drifted(InView, frozen=True):
    """The sender's weights differ from the chief's, as happens when unlike devices round differently."""

    lags: bool = False
    """It is only far behind, where the exchange overlaps the steps."""


class Resend(InView, frozen=True):
    """Some of the sender's pushes left during backward and are out of date, so it will not push the rest."""


class Thaw(InView, frozen=True):
    """The sender's script has begun to train frozen tensors, so steps must exchange these from now on."""

    tensors: tuple[TensorSpec, ...]


class Offered(InView, frozen=True):
    """Answers `Arm`: the sender keeps these files of version `step` until `Release`."""

    step: Natural
    files: tuple[str, ...]
    summary: bytes
    """What the checkpoint's manifest says of them: a `checkpoint_format.Summary` as JSON."""


class Read(InView, frozen=True):
    """Asks for a block of a file of version `step`. The coordinator passes it on to the `owner`."""

    owner: str
    reader: str
    step: Natural
    file: str
    offset: Natural


class Block(InView, frozen=True):
    """The answer to a `Read`, with the whole file's `size`. A file that does not exist has the size 0."""

    asked: Read
    size: Natural
    data: bytes


class Release(InView, frozen=True):
    """The coordinator needs the files of version `step` no longer; or, with no step, the frozen tensors."""

    step: Natural | None


class Evaluate(Message, frozen=True):
    """Asks for up to `wanted` more of an evaluation's batches, and brings the sums of earlier ones."""

    key: str
    """This is the same for all workers that make the same call of `job.evaluate`."""
    batches: Natural
    wanted: Natural
    sums: dict[Natural, dict[str, float]]
    text: str = ""
    """A result that is not made of sums. The first that comes becomes everyone's."""


class Assignment(Message, frozen=True):
    """The answer to `Evaluate`: batches to compute on; or, once all are done, the totals."""

    key: str
    batches: tuple[Natural, ...]
    totals: dict[str, float]
    text: str = ""


# Joining, reporting and leaving.


class Hello(Message, frozen=True):
    """A member sends this first on every connection to a coordinator."""

    member: Member
    note: str = ""
    """Why an earlier incarnation ended."""


class Welcome(Message, frozen=True):
    """The answer to `Hello`: the job as JSON, and what is known of its data."""

    job: str
    data: str
    share: Natural = 1
    """The share that a worker should warm up for."""
    trial: bool = False
    """Whether workers should time some trial passes, for the first shares."""
    script_seed: Natural = 0
    alone: bool = False
    """The job has no servers, and so no second worker."""
    workers: Natural = 1
    """How many workers the job starts with."""
    stored: tuple[str, ...] = ()
    """The tensors that the run's newest checkpoint has in its own files."""
    finished: Natural | None = None
    """The step at which the run's last job finished, if it did. A `break` there does not bind this job."""
    micro_batch: Natural = 0
    """The most samples that this worker may take in a pass, if an earlier start ran out of memory."""
    leads: bool = False
    """Whether this worker is expected to be the chief of its first view."""
    is_late: bool = False
    """Whether the job has had a view already."""


Marks = tuple[tuple[str, float, Amount], ...]
"""Checksums of what workers must have alike, though it is never sent.

Each is the words to say if it differs, a sum and a norm.
"""


class Ready(Message, frozen=True):
    """The sender has loaded its data and kernels. The fields are a worker's."""

    model: Model | None = None
    samples: Natural = 0
    timings: tuple[tuple[Natural, Amount], ...] = ()
    """(samples, seconds) of trial passes."""
    marks: Marks = ()
    frozen: str = ""
    """The digest of the sender's frozen tensors, if it has any."""
    pools: bool = False
    """Whether the sender can sum its gradient on the GPU."""
    lockstep: str = ""
    """In words, why the sender's steps cannot overlap the exchange. `auto` then keeps to sync mode."""

    def __post_init__(self) -> None:
        if self.model:
            check_names(self.model.sync)


class StepRecord(msgspec.Struct, array_like=True, frozen=True):
    """A worker's part in the step that led to version `step`."""

    view: Natural
    step: Natural
    samples: Natural
    loss: float | None
    compute: Amount
    wait: Amount
    queued: Amount
    """The part of `compute` in which the worker waited for a free core."""
    weight: Amount | None = None
    """What `loss` is the mean over, if not the samples."""
    ended: Amount = 0.0
    blocked: Amount = 0.0
    """The seconds on the worker's clock when the step ended, and how many of all those it was blocked."""


class Use(enum.IntEnum):
    """What a worker's time goes to. It is blocked by the exchange or by others, and cannot tell which."""

    LOADING = 0
    COMPUTING = 1
    BLOCKED = 2
    SCRIPT = 3


class Spent(msgspec.Struct, array_like=True, frozen=True):
    """A worker's clock, which has run since its first turn."""

    seconds: tuple[Amount, Amount, Amount, Amount]
    """They are in the order of `Use`."""
    now: Use
    samples: Natural
    """The samples of all steps within local mode's periods, which have no records of their own."""


class Horizon(msgspec.Struct, array_like=True, frozen=True):
    """How far a script that may have several loops expects to train. Only the status uses it."""

    step: Natural | None
    is_of_loop: bool
    """Whether that is only the present loop's end, since nothing tells how many more there will be."""


class Logged(msgspec.Struct, array_like=True, frozen=True):
    """A script's own figures on version `step`."""

    step: Natural
    figures: dict[str, float]


BUSY = ("computing", "evaluating", "saving", "finishing")
"""The states in which a worker does not listen. It is `finishing` while a script runs on after its loop."""
LOADING, BETWEEN_STEPS = "loading", "between steps"
DOWNLOADING, AWAITING_DOWNLOAD = "downloading", "awaiting a download"
"""The states of a script that has not joined: its download moves, or it waits for one of its host's."""


class Beat(Message, frozen=True):
    """A sign of life, with what the status shows of the sender."""

    state: str
    step: Natural = 0
    records: tuple[StepRecord, ...] = ()
    moved: Natural = 0
    """Grows while messages come from servers and workers, or parts of one. It stands still in a stall."""
    bytes_held: Natural = 0
    bytes_received: Natural = 0
    bytes_sent: Natural = 0
    refused: Natural = 0
    busy: Amount = 0.0
    """Seconds that a server has spent on messages and arithmetic."""
    logs: tuple[Logged, ...] = ()
    tables: tuple[tuple[Natural, Natural], ...] = ()
    """For each table, the rows whose primary the sender is, and the bytes that it holds."""
    transfers: tuple[Transfer, ...] = ()
    spent: Spent | None = None
    horizon: Horizon | None = None

    @property
    def activity(self) -> str:
        """The state for people. In the protocol, all of a worker's own part in a step is computing."""
        if self.state != "computing" or self.spent is None:
            return self.state
        return {Use.LOADING: LOADING, Use.SCRIPT: BETWEEN_STEPS}.get(self.spent.now, self.state)


class Evaluated(InView, frozen=True):
    """A worker's sums over its part of the test set. After the last step, this also says that it is done."""

    step: Natural
    totals: dict[str, float]
    failure: str = ""
    """What the sender's script raised after its loop."""


class Quit(InView, frozen=True):
    """The sender's script has left its loop at version `step`, short of the job's last."""

    step: Natural
    final: bool = True
    """Without this, the script may yet begin another loop."""


class Extend(InView, frozen=True):
    """The sender's script goes on after what was to be the job's last step."""


class Shrink(Message, frozen=True):
    """The sender has run out of memory. When it starts again, its passes must have at most this size."""

    micro_batch: Natural


class Failed(Message, frozen=True):
    """The sender's script would give a wrong model, so the job must not go on without it either."""

    reason: str


class Raised(Message, frozen=True):
    """The sender's script has raised an exception. If that ends the job, the result has its traceback."""

    exception: str
    traceback: str


class Leave(Message, frozen=True):
    """The sender wants to leave the job, and waits for `Dismiss`."""


class Dismiss(Message, frozen=True):
    """Tells one member to exit: with 0 it has left, with 1 it is restarted, with 2 it does not belong."""

    status: int
    reason: str


class Stop(Message, frozen=True):
    """Tells every member that the job has ended."""

    outcome: Outcome


BULK = Part, RowPart, SaveRows, RowsSaved, Block
"""Between a member and the coordinator, these keep their order only among themselves."""
