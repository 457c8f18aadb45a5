"""Each rule: what a device does with the form, and the form that is reported to work."""

from typing import NamedTuple

from ranvier.sim.faults import DEVICE_RULE
from ranvier.sim.trace import Doubt, Site


class Rule(NamedTuple):
    effect: str
    cure: str


_SILENT = "The device gives wrong values without an error"
_FRESH_PSUM = "Allocate a PSUM tensor for each sum"


def _refused(code: str) -> str:
    return f"The vendor's compiler refuses that ({code})"


def _once_refused(code: str) -> str:
    return f"The vendor's compiler has been seen to refuse that ({code})"


RULES = {
    "R1": Rule(f"{_refused('NCC_IBVF043')}, and older ones drop the bias", "Add it with `tensor_scalar` on Vector"),
    "R2": Rule(_SILENT, "Give the tensor a unique `name=`, or pass it as an argument"),
    "R3": Rule(_refused("NCC_IBIR092"), "Allocate PSUM in the loop's body, and carry sums in SBUF"),
    "R4": Rule(_SILENT, _FRESH_PSUM),
    "R5": Rule("A device has given garbage for that", f"{_FRESH_PSUM}, and read only what was written"),
    "R6": Rule("A device has read such an offset too early", "Pass it through `nisa.register_load`"),
    "R7": Rule("A device has read the wrong elements for that", "Use offset 0, and add to the run-time index instead"),
    "R8": Rule(_once_refused("NCC_IBIR030"), "Copy it to a tile of its own, and pass `.ap()` of that at offset 0"),
    "R9": Rule(_once_refused("NCC_ISQI001"), "Load it before the loop"),
    "R10": Rule("NKI 0.6 fails to trace that", "Copy from a tile that `memset` has filled"),
    "R11": Rule(_refused("in MLIR verification"), "Use `tensor_tensor` on GpSimd"),
    "R12": Rule(_refused("NCC_INLA001"), "Use fewer distinct functions, or split the kernel"),
    "R13": Rule("NKI 0.7 asks for `nl.private_hbm` there", "Allocate both sides in `nl.private_hbm`"),
    "R14": Rule(_once_refused("NCC_IXLV002"), "Run the same instructions on both cores, or use one core"),
    "R15": Rule("NKI 0.7 folds such a loop, so the cores' control flow can differ", "Use a Python loop"),
    "R16": Rule(_once_refused("NCC_IBIR297"), "Allocate 128 partitions for each, and slice both from partition 0"),
    "R17": Rule("The device fails at run time (NRT_EXEC_OOB)", "Split the tensor"),
    "R18": Rule(_refused("NCC_IXCG965"), "Use the Vector engine"),
    "R19": Rule(_refused("NCC_INLA001"), "Copy through a named scratch tensor"),
    "R20": Rule(_refused("NCC_IBIR440"), "Give it a unique `name=`"),
    "R21": Rule("That fails to compile or to load", "Use buffers in HBM"),
    "R22": Rule(_refused("NCC_IBIR040, NCC_IBIR829"), "Put the run-time offset on the HBM side of a DMA"),
    "R23": Rule("The runtime refuses to load that, as out of bounds", "Load into a fixed tile"),
    "R24": Rule("The vendor's compiler fails on that", "Use one flat device loop"),
    "R25": Rule(_refused("NCC_INLA001"), "Use smaller tiles"),
    "R26": Rule("The device adds the products together", "Pass `accumulate=` explicitly"),
    "R27": Rule(_once_refused("NCC_ISCH715"), _FRESH_PSUM),
    "R28": Rule(f"{_SILENT}, as its allocator does not avoid them", "Share one tile through `.view`"),
    "R29": Rule("The vendor's compiler refuses that", "Use one DMA for each row"),
    "R30": Rule("The vendor's compiler refuses that", "Transpose into float32, and narrow as you copy out"),
    "R31": Rule("A device has refused that, or hung", "Use `dma_engine.dma`"),
    "R32": Rule("The runtime refuses to load that", "Transfer longer runs, or split the kernel"),
    "R33": Rule(_refused("NCC_IBIR829"), "Go through a tile in SBUF"),
    "R34": Rule("That has given wrong values, or failed to compile", "Allocate every buffer in `nl.shared_hbm`"),
    "R35": Rule("The vendor's compiler refuses that", "Give each operand a tensor of its own"),
    "R36": Rule(f"{_SILENT} in the first", "Gather both in one call"),
}


def explain(rule: str, what: str) -> str:
    return f"{what}. {RULES[rule].effect}. {RULES[rule].cure}."


class Breach(NamedTuple):
    rule: str
    what: str
    site: Site
    disputed: bool = False
    """The report covers this form, but kernels that are known to run have it too."""

    def doubt(self) -> Doubt:
        return Doubt(DEVICE_RULE, f"{self.rule}: {explain(self.rule, self.what)}", self.site)
