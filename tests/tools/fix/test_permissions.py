import errno
import os
import stat

import pytest

import fmc_utils as fmc
from fmc_utils.tools.fix import output_directory as output_directory_module

pytestmark = pytest.mark.usefixtures("predicted_paths")
REPORT_NAMES = ("report.csv", "report.png", "left-out.csv")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def set_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def other_group_id():
    group_ids = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not group_ids:
        pytest.skip("requires a second group")
    return min(group_ids)


def test_modes_and_dates_are_preserved(source, output_directory, write_image):
    path = write_image(source / "private/shared/a.jpg")
    path.chmod(0o400)
    os.utime(path, (1e9, 1e9))
    write_image(source / "private/b.jpg")
    modes = {"": 0o750, "private": 0o700, "private/shared": 0o755, "private/b.jpg": 0o644}
    for name, mode in modes.items():
        (source / name).chmod(mode)
    fmc.fix(source, output_directory)
    assert {name: get_mode(output_directory / name) for name in modes} == modes
    assert get_mode(output_directory / "private/shared/a.jpg") == 0o600
    assert (output_directory / "private/shared/a.jpg").stat().st_mtime == 1e9


@pytest.mark.parametrize(
    ("file_mode", "directory_mode", "expected"),
    [(0o644, 0o755, 0o644), (0o640, 0o755, 0o640), (0o600, 0o755, 0o600), (0o644, 0o700, 0o600)],
)
def test_reports_are_no_more_readable_than_any_image(
    source, output_directory, write_image, file_mode, directory_mode, expected
):
    write_image(source / "public.jpg")
    write_image(source / "sub/a.jpg").chmod(file_mode)
    (source / "sub/notes.txt").touch()
    (source / "sub").chmod(directory_mode)
    fmc.fix(source, output_directory)
    assert {get_mode(output_directory / name) for name in REPORT_NAMES} == {expected}
    assert get_mode(output_directory / ".fmc-fix") == 0o700
    assert get_mode(output_directory / ".fmc-fix/journal.jsonl") == 0o600


def test_report_stays_private_while_it_has_earlier_private_rows(
    tmp_path, output_directory, write_image
):
    write_image(tmp_path / "card1/a.jpg").chmod(0o600)
    write_image(tmp_path / "card2/b.jpg")
    for card in ("card1", "card2"):
        fmc.fix(tmp_path / card, output_directory)
    assert get_mode(output_directory / "report.csv") == 0o600


def test_existing_public_directory_gets_private_files(source, output_directory, write_image):
    write_image(source / "a.jpg")
    source.chmod(0o700)
    output_directory.mkdir()
    fmc.fix(source, output_directory)
    assert get_mode(output_directory) == 0o755
    assert get_mode(output_directory / "a.jpg") == 0o600


def test_link_into_a_private_directory_gets_a_private_copy(source, output_directory, write_image):
    (source / "link.jpg").symlink_to(write_image(source / "private/a.jpg"))
    (source / "private").chmod(0o700)
    fmc.fix(source, output_directory)
    assert get_mode(output_directory / "link.jpg") == 0o600


def test_rerun_restricts_the_copy_of_a_source_made_private(source, output_directory, write_image):
    path = write_image(source / "a.jpg")
    fmc.fix(source, output_directory)
    path.chmod(0o600)
    fmc.fix(source, output_directory)
    assert get_mode(output_directory / "a.jpg") == 0o600


def test_temporary_files_are_private(source, output_directory, write_image, monkeypatch):
    modes = set()

    def record_modes(path, permissions):
        modes.add((get_mode(path), get_mode(output_directory / ".fmc-fix")))

    monkeypatch.setattr(output_directory_module, "apply_permissions", record_modes)
    write_image(source / "a.jpg")
    fmc.fix(source, output_directory)
    assert modes == {(0o600, 0o700)}


def test_group_is_preserved(source, output_directory, write_image, other_group_id):
    path = write_image(source / "sub/a.jpg")
    for restricted_path, mode in ((path, 0o640), (path.parent, 0o750)):
        os.chown(restricted_path, -1, other_group_id)
        restricted_path.chmod(mode)
    fmc.fix(source, output_directory)
    for name, mode in (("sub/a.jpg", 0o640), ("sub", 0o750), ("report.png", 0o640)):
        assert get_mode(output_directory / name) == mode
        assert (output_directory / name).stat().st_gid == other_group_id


def test_group_access_is_removed_if_chown_fails(
    source, output_directory, write_image, other_group_id, monkeypatch
):
    def deny_chown(*arguments):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for name, mode in (("a.jpg", 0o640), ("b.jpg", 0o664)):
        os.chown(write_image(source / name), -1, other_group_id)
        (source / name).chmod(mode)
    monkeypatch.setattr(os, "chown", deny_chown)
    fmc.fix(source, output_directory)
    modes = [get_mode(output_directory / name) for name in ("a.jpg", "b.jpg", "report.csv")]
    assert modes == [0o600, 0o644, 0o600]
