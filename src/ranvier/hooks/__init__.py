"""Import hooks by which `ranvier exec` runs scripts that were written for the vendor's stack."""
