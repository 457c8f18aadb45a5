"""Whatever the input, the reader gives a model or a short error."""

import random
import warnings

import pytest

from ranvier.errors import InputError
from ranvier.frontends import hlo
from ranvier.frontends.hlo import limits, schema
from ranvier.frontends.hlo.loading import load
from tests.support.xla import module, numbers, scalar_computation

X = numbers([2, 3])


def refusal(source):
    with pytest.raises(InputError) as caught:
        hlo.read(source)
    assert len(caught.value.message) < 1500
    return str(caught.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("no/such/model.pb", "[unreadable-file] cannot read no/such/model.pb"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"PK\x03\x04 an archive", "is not an HLO proto"),
        (module([X], "r = f32[2,3] negate(p0)")[:-8], "cannot read the model as HLO text"),
        ("module { func.func @main( }", "cannot read the model as StableHLO"),
        (module([X], "r = f32[3,2] negate(p0)"), "negate r in the model:4 is not valid HLO: it is declared f32[3,2]"),
        (module([X, X.T], "r = f32[2,3] add(p0, p1)"), "one type and shape: f32[2,3], f32[3,2]"),
        (module([X], "r = f32[2,3] xor(p0, p0)"), "not defined for this element type"),
        (module([], "c = f32[20] constant({...})"), "the constant at the model:3 was printed without its values"),
        (module([], "p = f32[<=8] parameter(0)"), "[dynamic-shape]"),
        ("func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> { return %x : tensor<?xf32> }", "[dynamic-shape]"),
        (module([], "p = c64[8] parameter(0)\nt = c64[8] tanh(p)"), "tanh of complex numbers, at t in the model:4"),
        (module([], "p = f32[1099511627776,1099511627776] parameter(0)"), "[limit-exceeded]"),
    ],
)
def test_the_error_names_the_cause(source, expected):
    assert expected in refusal(source)


def test_everything_unsupported_is_listed_at_once():
    body = """f = s8[2,3] stochastic-convert(p0, p0), metadata={source_file="audio.py" source_line=7}
        a = f32[2,3] custom-call(p0), custom_call_target="Mine\\033[2J"
        b = f32[2,3] custom-call(a), custom_call_target="Mine\\033[2J"
        n = s4[2,3] convert(p0)
        r = (s8[2,3], f32[2,3], s4[2,3]) tuple(f, b, n)"""
    message = refusal(module([X], body))
    assert "operator stochastic-convert, at f (audio.py:7) in the model:4" in message
    assert "custom call Mine\\x1b[2J, at a in the model:5 and 1 more" in message
    assert "element type s4" in message


def test_an_unused_instruction_is_refused_only_for_its_side_effects():
    unused = 'u = f32[] custom-call(), custom_call_target="Mine"{}\nr = f32[2,3] negate(p0)'
    assert hlo.read(module([X], unused.format(""))).histogram["custom-call"] == 1
    assert "custom call Mine" in refusal(module([X], unused.format(", custom_call_has_side_effect=true")))


def test_a_crash_in_the_parser_is_an_error_and_the_next_model_reads():
    assert "XLA's parser crashed" in refusal(module([], "p = " + "(" * 200_000 + "f32[]"))
    assert hlo.read(module([X], "r = f32[2,3] negate(p0)")).graph.outputs[0].shape == (2, 3)


def test_a_short_text_cannot_declare_a_huge_constant():
    assert "[invalid-model]" in refusal(module([], "r = f32[100000,100000] constant({{1}})"))


def nested_calls(depth, calls):
    computations = [scalar_computation("level0", ["f32"], "r = f32[] negate(a)")]
    for level in range(1, depth + 1):
        body = [
            f"{result} = f32[] call({operand}), to_apply=level{level - 1}" for operand, result in ("ab", "bc")[:calls]
        ]
        computations.append(scalar_computation(f"level{level}", ["f32"], "\n".join(body)))
    return module([numbers([])], f"r = f32[] call(p0), to_apply=level{depth}", *computations)


def test_limits_on_nesting_and_inlining():
    assert len(hlo.read(nested_calls(limits.NESTING - 2, 1)).graph.nodes) == 2
    assert "too deeply" in refusal(nested_calls(limits.NESTING, 1))
    assert "once its calls are inlined" in refusal(nested_calls(50, 2))


def test_limits_on_size(tmp_path):
    computation = schema.ComputationOutline(instructions=[b""] * (limits.INSTRUCTIONS + 1)).SerializeToString()
    assert "1,000,001 instructions" in refusal(schema.Outline(parts=[computation]).SerializeToString())
    with open(tmp_path / "huge.pb", "wb") as sparse:
        sparse.truncate(limits.FILE_BYTES + 1)
    assert "2,147,483,648 bytes" in refusal(tmp_path / "huge.pb")


def seed_module():
    """Most kinds of instruction, all of them live."""
    import jax
    import jax.numpy as jnp
    from jax import lax

    def everything(x, index, key):
        image = x.reshape(1, 2, 4, 4)
        return (
            jax.grad(lambda v: lax.reduce_window(v, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME").sum())(
                image
            ),
            lax.conv_transpose(image, image.reshape(2, 2, 4, 2), (2, 2), "SAME"),
            x.at[index].add(x[index] @ x.T @ x),
            lax.top_k(jnp.sort(x).cumsum(1), 2),
            lax.fori_loop(0, 3, lambda i, v: lax.dynamic_update_slice(v, v[:1], (i, i)), x).argmax(1),
            lax.switch(index[0], [jnp.tanh, jnp.flip], jnp.pad(x, 1)),
            lax.rng_bit_generator(key, (3,))[1],
        )

    traced = jax.jit(everything).trace(numbers([4, 8]), numbers([3], "s32"), numbers([4], "u32"))
    return load(traced.lower(lowering_platforms=("tpu",)).as_text()).proto


def mutate(message, rng):
    """Changes one field, somewhere inside `message`."""
    field = rng.choice([field for field, _ in message.ListFields()] * 4 + list(message.DESCRIPTOR.fields))
    value, is_list = getattr(message, field.name), hasattr(getattr(message, field.name), "append")
    number = rng.choice(
        [0, 1, 2, 3, 5, 11, 13, -1, -2, 10**6, 2**31 - 1] + [2**40, 2**62] * (field.type == field.TYPE_INT64)
    )
    if is_list and value and rng.random() < 0.2:
        del value[rng.randrange(len(value))]
    elif field.message_type:
        mutate((rng.choice(value) if value else value.add()) if is_list else value, rng)
    elif field.name == "opcode":
        message.opcode = rng.choice(sorted(hlo.rules.RULES))
    elif field.type in (field.TYPE_INT32, field.TYPE_INT64) and is_list:
        value.insert(rng.randint(0, len(value)), number)
        if len(value) > 1 and rng.random() < 0.7:
            del value[rng.randrange(len(value))]
    elif field.type in (field.TYPE_INT32, field.TYPE_INT64):
        setattr(message, field.name, number)
    else:
        message.ClearField(field.name)


def mutants(count):
    original, rng = seed_module().SerializeToString(), random.Random(0)
    for _ in range(count):
        data = bytearray(original)
        if rng.random() < 0.2:
            data[rng.randrange(len(data))] = rng.randrange(256)
            yield bytes(data[: rng.choice([len(data), rng.randrange(len(data))])])
            continue
        proto = schema.Module.FromString(original)
        instructions = [each for computation in proto.computations for each in computation.instructions]
        target = rng.choice([proto, *instructions, *(each for each in instructions if each.ByteSize() > 110)])
        for _ in range(rng.choice([1, 1, 2])):
            mutate(target, rng)
        yield proto.SerializeToString()


@pytest.mark.parametrize("count", [100, pytest.param(6_000, marks=pytest.mark.slow)])
def test_a_mutated_proto_reads_or_is_refused(count):
    refused = 0
    for data in mutants(count):
        try:
            with warnings.catch_warnings(action="ignore"):
                hlo.read(data)
        except InputError:
            refused += 1
    assert count // 5 < refused < count
