"""Modelled time, from the instructions that NKI text really issues. It is the same model for anyone's kernels."""

from ranvier.timing.summary import KernelTime, Profile, profile, profile_traces

__all__ = ["KernelTime", "Profile", "profile", "profile_traces"]
