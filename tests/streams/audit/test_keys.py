from concurrent.futures import ThreadPoolExecutor

import pytest

from tokentape.schemas.base import OperatorError
from tokentape.streams.audit import keys


def test_edges_that_start_together_share_one_private_file(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        made = pool.map(keys.own_key, [tmp_path / "data"] * 8)
        assert len({keys.name_of(key.public_key()) for key in made}) == 1
    [path] = (tmp_path / "data").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_key_file_may_hold_several_keys_and_windows_line_ends(tmp_path):
    names = [keys.name_of(keys.own_key(tmp_path / each).public_key()) for each in "ab"]
    path = tmp_path / "keys.pem"
    path.write_bytes(b"\xef\xbb\xbf" + keys.as_pem(names).replace(b"\n", b"\r\n"))
    assert list(keys.public_keys(path)) == names


def test_the_wrong_half_of_a_key_is_refused(tmp_path):
    public = tmp_path / "public.pem"
    public.write_bytes(keys.as_pem([keys.name_of(keys.own_key(tmp_path).public_key())]))
    with pytest.raises(OperatorError, match="not an unencrypted Ed25519 private key"):
        keys.private_key(public)
    with pytest.raises(OperatorError, match="holds no Ed25519 public key"):
        keys.public_keys(tmp_path / "audit-key.pem")
