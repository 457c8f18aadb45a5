"""What the vendor's frameworks call the tensors of a model's NEFF."""

from ranvier.frontends.hlo.schema import Proto


def of(module: Proto | None, inputs: int, outputs: int) -> tuple[list[str], list[str]]:
    """The names that the module states, if it states them all, and otherwise `input0`, `output0` and so on."""
    instructions = _entry(module).instructions if module else []
    parameters = sorted((x for x in instructions if x.opcode == "parameter"), key=lambda x: x.parameter_number)
    given = [name for parameter in parameters for name in _stated(parameter, "neff_input_names")]
    made = [name for instruction in instructions for name in _stated(instruction, "neff_output_names")]
    return _or_numbered(given, "input", inputs), _or_numbered(made, "output", outputs)


def _entry(module: Proto) -> Proto:
    entries = [each for each in module.computations if each.id == module.entry_computation_id]
    return (entries or module.computations)[-1]


def _stated(instruction: Proto, key: str) -> list[str]:
    values = [each.value for each in instruction.frontend_attributes.map if each.key == key]
    return [name.strip() for value in values for name in value.split(",")]


def _or_numbered(stated: list[str], stem: str, count: int) -> list[str]:
    return stated if len(stated) == count else [f"{stem}{number}" for number in range(count)]
