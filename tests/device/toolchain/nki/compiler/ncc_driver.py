import inspect
import os
import pickle
import shlex
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class CompileOptions:
    target: str = "trn1"
    lnc: int = 1
    artifacts_dir: str | None = None
    output_path: str = "file.neff"
    reorders: bool = True

    def __post_init__(self):
        if self.target not in ("trn1", "inf2", "trn2", "trn3"):
            raise ValueError(f"Invalid target: {self.target}")

    def disable_backend_optimizations(self):
        return replace(self, reorders=False)


def compile_bir_to_neff(compile_opts, bir, input_arrays, argument_names, output_arg_names):
    """The NEFF holds the source, which the stand-in runtime simulates. `neuronx-cc` comes from PATH, as it does."""
    assert not compile_opts.reorders
    subprocess.run(["neuronx-cc", *shlex.split(os.environ.get("NEURON_CC_FLAGS", ""))], check=True)
    content = {
        "source": Path(inspect.getsourcefile(bir.kernel.func)).read_text(),
        "files": {path.name: path.read_bytes() for path in Path().glob("*.npy")},
        "function": bir.kernel.func.__name__,
        "target": compile_opts.target.replace("inf2", "trn1"),
        "lnc": compile_opts.lnc,
        "parameters": bir.parameters,
        "inputs": [vars(spec) for spec in bir.descriptor.input_specs],
        "outputs": [vars(spec) for spec in bir.descriptor.output_specs],
        "collectives": bir.has_collectives,
    }
    Path(compile_opts.output_path).write_bytes(bytes(1024) + pickle.dumps(content))
