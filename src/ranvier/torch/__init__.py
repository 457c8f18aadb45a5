"""Compiles PyTorch models, with the calls that `torch_neuronx` has.

Importing this also registers the op that a saved module runs, so import it before `torch.jit.load`.
"""

from ranvier.torch.analysis import analyze
from ranvier.torch.buckets import BucketModelConfig, bucket_model_trace
from ranvier.torch.data_parallel import DataParallel
from ranvier.torch.module import TracedModule, dynamic_batch, load, replace_weights
from ranvier.torch.partition import PartitionerConfig
from ranvier.torch.placement import multicore_context, neuron_cores_context, set_multicore, set_neuron_cores
from ranvier.torch.sharing import Example, trace_module
from ranvier.torch.tracing import trace
from ranvier.torch.training import CompiledStep, compile_step

__all__ = [
    "BucketModelConfig",
    "CompiledStep",
    "DataParallel",
    "Example",
    "PartitionerConfig",
    "TracedModule",
    "analyze",
    "bucket_model_trace",
    "compile_step",
    "dynamic_batch",
    "load",
    "multicore_context",
    "neuron_cores_context",
    "replace_weights",
    "set_multicore",
    "set_neuron_cores",
    "trace",
    "trace_module",
]
