"""Each message, in its wordings for notebooks, programs and clusters."""

import inspect
import pickle
import pkgutil
from importlib import import_module

import gpumagic._wording
from gpumagic._records.messages import Code, Message
from gpumagic._wording import row_advice, row_details

EXAMPLES = {
    "int": 2**20,
    "bool": True,
    "str": "name",
    "str | None": "name",
    "int | None": 2**30,
    "float | None": 0.5,
    "Sequence[str]": ["a", "b"],
    "Message": row_advice.RESET_FREES,
}


def example_of(function):
    arguments = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.default is parameter.empty:
            annotation = parameter.annotation
            name = annotation.__name__ if type(annotation) is type else str(annotation).rpartition(".")[2]
            arguments.append(EXAMPLES[name])
    return function(*arguments)


def all_messages():
    messages = {}
    for found in pkgutil.iter_modules(gpumagic._wording.__path__, "gpumagic._wording."):
        for name, value in vars(import_module(found.name)).items():
            if isinstance(value, Message):
                messages[name] = value
            elif inspect.isfunction(value) and value.__module__ == found.name and not name.startswith("_"):
                messages[name] = example_of(value)
    return messages


def test_no_program_is_told_to_use_a_magic():
    messages = all_messages()
    assert len(messages) > 80
    assert [name for name, message in messages.items() if "`%" in message.in_a_program] == []


def test_none_is_left_out_of_a_programs_report():
    assert [name for name, message in all_messages().items() if not message.in_a_program] == []


def test_a_message_comes_from_a_worker_whole():
    advice, detail = pickle.loads(pickle.dumps([row_advice.COMPACT, row_details.still_held_by(["a"], 1, ["a"])]))
    assert (advice, advice.code, advice.on_a_cluster) == (row_advice.COMPACT, Code.COMPACTING_HELPS, "")
    assert detail.variables == ["a"]
