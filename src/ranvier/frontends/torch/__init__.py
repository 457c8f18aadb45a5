"""The reader of PyTorch: from a call to a `Captured` graph, and from that to a `Model`.

`ranvier.torch` imports only the names here.
"""

from ranvier.frontends.torch.captured import Captured, has_values, is_operator, is_static, needed
from ranvier.frontends.torch.exported import Program, load_program, read_exported
from ranvier.frontends.torch.lower import Lowering, Value, leaf
from ranvier.frontends.torch.recording.answers import RECORDING
from ranvier.frontends.torch.recording.effects import Sealed, Used
from ranvier.frontends.torch.recording.held import memory_of, overlap
from ranvier.frontends.torch.recording.session import Recording, record
from ranvier.frontends.torch.recording.snapshot import Snapshot
from ranvier.frontends.torch.recording.take import Subject
from ranvier.frontends.torch.sources import op_name, source_of
from ranvier.frontends.torch.stage import SEED, Stage, to_model

__all__ = [
    "RECORDING",
    "SEED",
    "Captured",
    "Lowering",
    "Program",
    "Recording",
    "Sealed",
    "Snapshot",
    "Stage",
    "Subject",
    "Used",
    "Value",
    "has_values",
    "is_operator",
    "is_static",
    "leaf",
    "load_program",
    "memory_of",
    "needed",
    "op_name",
    "overlap",
    "read_exported",
    "record",
    "source_of",
    "to_model",
]
