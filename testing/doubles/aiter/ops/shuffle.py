def shuffle_weight(x, layout=(16, 16)):
    assert layout == (16, 16)
    (n, k), run = x.shape[-2:], 16 // x.element_size()
    shuffled = x.view(-1, n // 16, 16, k // run, run).transpose(2, 3).reshape(x.shape)
    shuffled.is_shuffled = True
    return shuffled
