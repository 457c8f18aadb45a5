"""What the vendor's frameworks call the tensors of a model's NEFF."""

from ranvier.frontends.hlo.schema import Proto


def of(module: Proto | None, inputs: int, outputs: int) -> tuple[list[str], list[str]]:
    """The names that the module states, if it states them all, and otherwise `input0`, `output0` and so on."""
    given, made = stated(module, inputs, outputs) if module else ([], [])
    return given or _numbered("input", inputs), made or _numbered("output", outputs)


def stated(module: Proto, inputs: int, outputs: int) -> tuple[list[str], list[str]]:
    """Each list is empty unless the module gives all those tensors a name of their own."""
    # Searching the bytes is far quicker than reading the attributes of every instruction one by one.
    attributed = (each for each in _entry(module).instructions if each.HasField("frontend_attributes"))
    instructions = [each for each in attributed if b"neff_" in each.frontend_attributes.SerializeToString()]
    parameters = sorted((x for x in instructions if x.opcode == "parameter"), key=lambda x: x.parameter_number)
    given = [name for parameter in parameters for name in _stated(parameter, "neff_input_names")]
    made = [name for instruction in instructions for name in _stated(instruction, "neff_output_names")]
    return _if_complete(given, inputs), _if_complete(made, outputs)


def _entry(module: Proto) -> Proto:
    entries = [each for each in module.computations if each.id == module.entry_computation_id]
    return (entries or module.computations)[-1]


def _stated(instruction: Proto, key: str) -> list[str]:
    values = [each.value for each in instruction.frontend_attributes.map if each.key == key]
    return [name.strip() for value in values for name in value.split(",")]


def _if_complete(names: list[str], count: int) -> list[str]:
    return names if len(names) == len(set(names) - {""}) == count else []


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}{number}" for number in range(count)]
