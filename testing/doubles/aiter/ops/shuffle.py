def shuffle_weight(x, layout=(16, 16)):
    assert layout == (16, 16) and x.element_size() == 1
    n, k = x.shape[-2:]
    shuffled = x.view(-1, n // 16, 16, k // 16, 16).transpose(2, 3).reshape(x.shape)
    shuffled.is_shuffled = True
    return shuffled
