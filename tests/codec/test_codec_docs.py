from manual import ROOT, blocks


def test_the_examples_of_the_codec_page_run(real_model, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for example in blocks("codec.md"):
        exec(example, names)
    assert names["codes"][names["a"]].shape == (8, 2)
    assert names["codec"].encoder.downsample.weight.grad.any()
