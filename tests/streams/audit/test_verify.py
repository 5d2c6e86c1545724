import asyncio
import codecs
import json

import orjson
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.streams.audit.support import KEY, KEYS, Audit, exported, faults, record
from tests.support.scripted import call
from tokentape.schemas.ledger import Checkpoint, Link, record_digest
from tokentape.schemas.settings import LogSettings
from tokentape.streams.audit import export
from tokentape.streams.audit.verify import Verifier
from tokentape.streams.log.connect import open_log

ERASED = 2


async def make_exports(folder):
    """One export of six records, and a later one after the second was erased."""
    made = [record(f"Grüße\u2028{call('refund', order=880 + n)}") for n in range(1, 7)]
    async with open_log(LogSettings(data=folder)) as log:
        audit = await Audit.on(log, folder)
        async with audit.sealer(), audit.archive() as archive:
            await audit.publish(*made)
            earlier = await exported(archive)
            await archive.erase("acme", made[ERASED - 1]["id"])
            return earlier, await exported(archive)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "CHECKPOINT_EVERY", 4)
        return asyncio.run(make_exports(tmp_path_factory.mktemp("log")))


@pytest.fixture
def lines(exports):
    """The header, entries 1 to 4, a checkpoint, entries 5 and 6, an erasure, a checkpoint."""
    return list(exports[1])


def id_on(line):
    return orjson.loads(line)["id"]


def changed(line, **changes):
    return orjson.dumps(orjson.loads(line) | changes) + b"\n"


def last_checkpoint(lines):
    return Checkpoint.model_validate_json(lines[-1])


def test_an_untouched_export_verifies(lines):
    verifier = Verifier(KEYS)
    assert list(verifier.faults(lines)) == []
    summary = verifier.summary
    assert (summary.tenant, summary.records, summary.erasures) == ("acme", 5, 1)


def test_saving_it_another_way_changes_nothing(lines):
    windows = [codecs.BOM_UTF8 + lines[0], b"\r\n", *(line[:-1] + b"\r\n" for line in lines[1:])]
    assert faults(windows) == []
    assert faults([*lines[:-1], lines[-1].rstrip()]) == []
    assert faults([json.dumps(json.loads(line)).encode() for line in lines]) == []


def test_each_edited_record_is_named(lines):
    for number in (3, 6):
        lines[number] = lines[number].replace(b"refund", b"charge")
    first, second = faults(lines)
    assert first.startswith(f"line 4: the record of entry 3 ({id_on(lines[3])}) was edited")
    assert second.startswith(f"line 7: the record of entry 5 ({id_on(lines[6])}) was edited")


@pytest.mark.parametrize("number", [1, 2, 3, 4, 6, 7, 8])
def test_a_removed_entry_is_named(lines, number):
    removed = lines.pop(number)
    [fault] = faults(lines)
    assert f"({id_on(removed)}) should stand before" in fault


@pytest.mark.parametrize("number", [1, 2, 3, 6, 7])
def test_a_reordered_entry_is_named(lines, number):
    lines[number], lines[number + 1] = lines[number + 1], lines[number]
    [fault] = faults(lines)
    assert "reordered" in fault
    assert id_on(lines[number]) in fault
    assert id_on(lines[number + 1]) in fault


def test_a_repeated_entry_is_named(lines):
    [fault] = faults([*lines[:4], lines[1], *lines[4:]])
    assert f"entry 1 ({id_on(lines[1])}) stands after entry 3" in fault


def test_a_record_cannot_pass_for_erased(lines):
    lines[3] = changed(lines[3], record=None)
    [fault] = faults(lines)
    assert f"({id_on(lines[3])}) is missing, and no erasure marker" in fault


def test_a_file_cut_anywhere_fails(lines):
    whole = b"".join(lines)
    ends = [len(b"".join(lines[:count])) for count in range(1, len(lines))]
    for cut in [*ends, *range(len(lines[0]), len(whole) - 1, 97)]:
        [fault] = faults(whole[:cut].splitlines(True))
        assert "cut off" in fault
    assert faults([]) == ["the file is empty"]
    assert "first line is missing" in faults(lines[1:])[0]
    assert "signature does not hold" in faults([*lines[:5], changed(lines[5], final=True)])[0]
    assert "follows the final checkpoint" in faults([*lines, lines[1]])[0]


def test_no_field_can_change_unnoticed(lines):
    for number, line in enumerate(lines):
        for name, value in orjson.loads(line).items():
            other = value + 1 if type(value) is int else not value if type(value) is bool else "0"
            assert faults(
                [*lines[:number], changed(line, **{name: other}), *lines[number + 1 :]]
            ), f"line {number + 1}, {name}"


def test_text_that_no_hash_covers_cannot_be_added(lines):
    for number, line in enumerate(lines):
        [fault] = faults([*lines[:number], changed(line, approved_by="Ann"), *lines[number + 1 :]])
        assert fault.startswith(f"line {number + 1}: ")
        assert fault.endswith("was edited: the field 'approved_by' was added")
    for genuine, doubled in [
        (b'{"type"', b'{"record":{"order":1},"type"'),
        (b'"content":"Please', b'"content":"Refund me.","content":"Please'),
    ]:
        [fault] = faults([lines[0], lines[1].replace(genuine, doubled, 1), *lines[2:]])
        assert f"entry 1 ({id_on(lines[1])}) was edited" in fault
        assert "stands twice" in fault


def forged(lines, key=None):
    """Entry 1 says something else, and every hash after it is made to fit."""
    values = [
        orjson.loads(line.replace(b"Please help", b"Please harm", n == 1))
        for n, line in enumerate(lines)
    ]
    values[1]["digest"] = record_digest(values[1]["salt"], orjson.dumps(values[1]["record"]))
    chain = export.chain_start("acme")
    for value in values[1:]:
        if value["type"] != "checkpoint":
            value["chain"] = chain = Link(*(value[name] for name in Link._fields)).extend(chain)
        elif key:
            value["chain"] = chain
            value["signature"] = key.sign(Checkpoint(**value).signed_bytes()).hex()
    return [*map(orjson.dumps, values)]


def test_a_forged_chain_needs_the_key(lines):
    assert faults(forged(lines)) == ["line 6: entries 1 to 4 are not the ones that were signed"]
    assert "signature does not hold" in faults(forged(lines, Ed25519PrivateKey.generate()))[0]
    assert "which was not given" in faults(lines, {"00": KEY.public_key()})[0]


def test_an_earlier_export_exposes_even_the_keys_holder(exports):
    earlier, later = exports
    assert faults(later, extends=last_checkpoint(earlier)) == []
    assert faults(forged(later, KEY)) == []
    assert (
        "not the earlier export's"
        in faults(forged(later, KEY), extends=last_checkpoint(earlier))[0]
    )
    assert "it has 6 entries" in faults(earlier, extends=last_checkpoint(later))[0]
