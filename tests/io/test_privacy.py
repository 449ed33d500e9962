from sgm.io.privacy import short_names, without_folders


def test_other_paths_in_a_reason_lose_their_folders(tmp_path):
    private = tmp_path / "home/ann/secret clients"
    private.mkdir(parents=True)
    reason = f"Cannot write '{private}/z.pt' (Input/output error) for /gone/in/sub/a.mp4 at 30000/1001 fps."
    expected = "Cannot write 'z.pt' (Input/output error) for sub/a.mp4 at 30000/1001 fps."
    assert without_folders(reason, "/gone/in/sub/a.mp4", "sub/a.mp4") == expected


def test_rows_keep_as_much_of_their_paths_as_tells_them_apart():
    names = ["/home/ann/one/best", "../two/best", "~/clients/x265", "runs/mine", "org/vae"]
    assert short_names(names) == ["one/best", "two/best", "x265", "runs/mine", "org/vae"]
