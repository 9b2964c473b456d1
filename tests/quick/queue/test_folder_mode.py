from hsgate.queue.folder import Folder


def test_the_gates_own_models_do_not_make_its_folder_pass_for_a_shared_one(tmp_path):
    folder = Folder(tmp_path)
    folder.models.mkdir()
    tmp_path.chmod(0o755)
    folder.claim()
    assert tmp_path.stat().st_mode & 0o777 == 0o700
